# The C++ package: `find_package(turnout)` gives turnout::turnout, turnout::comm and turnout::nccl.
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

write_basic_package_version_file(turnout-config-version.cmake COMPATIBILITY AnyNewerVersion)

# Installs the headers, the libraries that follow and the package's files, as a component.
function(turnout_install component include_folder library_folder)
  set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME ${component})
  set(config_folder ${library_folder}/cmake/turnout)
  install(TARGETS ${ARGN} EXPORT ${component} DESTINATION ${library_folder}
          INCLUDES DESTINATION ${include_folder})
  # In folders of their own, so that only a program that asks for them gets them in place of NCCL's.
  install(TARGETS turnout_nccl EXPORT ${component} DESTINATION ${library_folder}/turnout
          INCLUDES DESTINATION ${include_folder}/turnout/nccl)
  install(DIRECTORY include/turnout DESTINATION ${include_folder} REGEX "/turnout/comm(\\.hpp)?$" EXCLUDE)
  install(FILES ${turnout_comm_header} DESTINATION ${include_folder}/turnout)
  install(EXPORT ${component} NAMESPACE turnout:: FILE turnout-targets.cmake DESTINATION ${config_folder})
  install(FILES cmake/turnout-config.cmake ${PROJECT_BINARY_DIR}/turnout-config-version.cmake
          DESTINATION ${config_folder})
endfunction()

turnout_install(cpp ${CMAKE_INSTALL_INCLUDEDIR} ${CMAKE_INSTALL_LIBDIR} turnout turnout_comm)
if(SKBUILD)
  turnout_install(python turnout/include turnout/lib turnout_shared turnout_shared_comm)
endif()
