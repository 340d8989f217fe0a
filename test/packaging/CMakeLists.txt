foreach(way install archive subdirectory fetch command-line)
  add_test(NAME "packaging: a consumer builds and runs through ${way}"
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/check.sh ${way} ${PROJECT_VERSION})
  set_tests_properties("packaging: a consumer builds and runs through ${way}" PROPERTIES
    LABELS packaging TIMEOUT 600 COST 100  # The longest tests, so they start first.
    ENVIRONMENT "CMAKE=${CMAKE_COMMAND};CXX=${CMAKE_CXX_COMPILER};CUDACXX=${CMAKE_CUDA_COMPILER};CUDAToolkit_ROOT=${CUDAToolkit_BIN_DIR}/.."
    ENVIRONMENT_MODIFICATION
      "CXXFLAGS=string_append: ${cupool_quick_compiler};CUDAFLAGS=string_append: ${cupool_quick_nvcc}")
endforeach()

add_test(NAME "packaging: a missing definition for CCCL is one error, or none"
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/definition.sh ${CMAKE_CXX_COMPILER}
                 "-I$<JOIN:$<TARGET_PROPERTY:cupool_static,INCLUDE_DIRECTORIES>,;-I>" COMMAND_EXPAND_LISTS)
set_tests_properties("packaging: a missing definition for CCCL is one error, or none" PROPERTIES LABELS packaging-versions)

if(CUPOOL_HAS_REPLAY AND CUPOOL_BUILD_TOOLS AND CUPOOL_INSTALL)
  add_test(NAME "packaging: an installed cupool-replay reads a compressed trace"
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/replay.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR}/tools/replay
                   ${PROJECT_SOURCE_DIR}/benchmarks/traces/resnet50-train.csv.xz)
  set_tests_properties("packaging: an installed cupool-replay reads a compressed trace" PROPERTIES LABELS packaging)
endif()

# One source, built in each way in which libraries come to meet.
function(add_test_library name cupool visibility)
  add_library(${name} SHARED libraries/library.cpp ${ARGN})
  target_link_libraries(${name} PRIVATE ${cupool} cupool_options)
  target_compile_definitions(${name} PRIVATE LIBRARY_NAME=${name})
  target_compile_options(${name} PRIVATE -O0)  # Leaves every inline function for the dynamic linker to merge.
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET ${visibility} BUILD_RPATH $ORIGIN
                        CUDA_RUNTIME_LIBRARY None LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

add_test_library(hidden_library cupool::cupool hidden)
add_test_library(sealed_library cupool::cupool hidden)
target_link_options(sealed_library PRIVATE
                    LINKER:--gc-sections,--version-script=${CMAKE_CURRENT_SOURCE_DIR}/libraries/sealed.map)

cupool_add_library(cupool_shared SHARED ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(cupool_shared PRIVATE cupool_options)
set_target_properties(cupool_shared PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
cupool_batch(cupool_shared)
add_test_library(client_library cupool_shared hidden)

# These two have the source itself, as in a build without CMake, and so export all of it.
add_test_library(open_library cupool::headers default ${PROJECT_SOURCE_DIR}/src/parts/pools.cpp)
target_compile_definitions(open_library PRIVATE NVTX_DISABLE)
add_test_library(old_abi_library cupool::headers default ${PROJECT_SOURCE_DIR}/src/parts/pools.cpp)
target_compile_definitions(old_abi_library PRIVATE _GLIBCXX_USE_CXX11_ABI=0)
cupool_batch(open_library old_abi_library)
set_target_properties(cupool_shared open_library old_abi_library PROPERTIES EXPORT_COMPILE_COMMANDS OFF)

cupool_add_objects(plugin_tests libraries/plugins.cpp)
cupool_add_test(test_plugins_simulated LIBRARIES plugin_tests core_subject core_rig_simulated)
cupool_add_test(test_plugins_gpu GPU LIBRARIES plugin_tests core_subject core_rig_gpu)
cupool_add_test(test_linked_libraries SOURCES libraries/linked.cpp
                LIBRARIES hidden_library sealed_library client_library cupool_simulator)
cupool_add_test(test_loaded_libraries GPU SOURCES libraries/loaded.cpp CUPOOL cupool::headers)
foreach(program test_plugins_simulated test_plugins_gpu test_linked_libraries test_loaded_libraries)
  add_dependencies(${program} open_library old_abi_library hidden_library sealed_library client_library)
  set_target_properties(${program} PROPERTIES BUILD_RPATH $ORIGIN)
endforeach()

add_test(NAME "packaging: every exported name carries the release and the string ABI"
         COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/symbols.sh v${PROJECT_VERSION_MAJOR}_${PROJECT_VERSION_MINOR}
                 $<TARGET_FILE:open_library> $<TARGET_FILE:old_abi_library>)
set_tests_properties("packaging: every exported name carries the release and the string ABI"
                     PROPERTIES LABELS packaging)
