cmake_minimum_required(VERSION 3.25)
project(turnout_nccl_example LANGUAGES C)

find_package(turnout 0.1 REQUIRED)

add_executable(ring ring.c)
target_link_libraries(ring PRIVATE turnout::nccl)
