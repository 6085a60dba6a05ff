cmake_minimum_required(VERSION 3.25)
project(turnout_example LANGUAGES CXX)

find_package(turnout 0.1 REQUIRED)

add_executable(moe_layer moe_layer.cpp)
target_link_libraries(moe_layer PRIVATE turnout::turnout)
