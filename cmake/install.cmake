include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_DATADIR}/cmake/cupool)
set(source_dir ${CMAKE_INSTALL_DATADIR}/cupool/src)
configure_package_config_file(cmake/cupool-config.cmake.in cupool-config.cmake INSTALL_DESTINATION ${package_dir}
  PATH_VARS CMAKE_INSTALL_INCLUDEDIR source_dir NO_SET_AND_CHECK_MACRO NO_CHECK_REQUIRED_COMPONENTS_MACRO)
write_basic_package_version_file(cupool-config-version.cmake COMPATIBILITY SameMajorVersion ARCH_INDEPENDENT)

install(DIRECTORY include/cupool TYPE INCLUDE)
install(DIRECTORY src/ DESTINATION ${source_dir})
install(FILES cmake/cupool-dependencies.cmake cmake/cupool-library.cmake ${PROJECT_BINARY_DIR}/cupool-config.cmake
              ${PROJECT_BINARY_DIR}/cupool-config-version.cmake DESTINATION ${package_dir})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DATADIR}/doc/cupool)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_VENDOR cupool)
  set(CPACK_PACKAGE_FILE_NAME cupool-${PROJECT_VERSION})
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_SOURCE_GENERATOR TGZ)
  set(CPACK_SOURCE_IGNORE_FILES /[.]git/ /[.]deps/ ^${PROJECT_SOURCE_DIR}/build/)
  set(CPACK_VERBATIM_VARIABLES ON)
  include(CPack)
endif()
