foreach(way install archive subdirectory fetch)
  add_test(NAME "packaging: a consumer builds and runs through ${way}"
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${way} ${PROJECT_VERSION})
  set_tests_properties("packaging: a consumer builds and runs through ${way}" PROPERTIES
    LABELS packaging TIMEOUT 600
    ENVIRONMENT "CMAKE=${CMAKE_COMMAND};CXX=${CMAKE_CXX_COMPILER};CUDACXX=${CMAKE_CUDA_COMPILER};CUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/..")
endforeach()

foreach(name first_library second_library)
  add_library(${name} SHARED libraries/library.cpp)
  target_link_libraries(${name} PRIVATE cupool::cupool cupool_options)
  target_compile_definitions(${name} PRIVATE LIBRARY_NAME=${name})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON
                        CUDA_RUNTIME_LIBRARY None LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endforeach()

cupool_add_test(test_linked_libraries SOURCES libraries/linked.cpp
                LIBRARIES first_library second_library cupool_simulator)
cupool_add_test(test_loaded_libraries GPU SOURCES libraries/loaded.cpp)
add_dependencies(test_loaded_libraries first_library second_library)
set_target_properties(test_linked_libraries test_loaded_libraries PROPERTIES BUILD_RPATH $ORIGIN)
