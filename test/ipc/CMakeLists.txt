# fuzz_decoder.cpp needs clang++, so ci/fuzz builds it.
cupool_add_test(test_ipc SANITIZE SOURCES dead_peers.cpp elsewhere.cpp lifetime.cpp pages.cpp protocol.cpp
                LIBRARIES cupool_simulator)
target_compile_definitions(test_ipc PRIVATE CUPOOL_STORED_MESSAGES="${CMAKE_CURRENT_SOURCE_DIR}/protocol-1.bin"
                           CUPOOL_STORED_PAGE_MESSAGES="${CMAKE_CURRENT_SOURCE_DIR}/protocol-1-pages.bin")
if(CUPOOL_SANITIZE MATCHES undefined)
  target_compile_definitions(test_ipc PRIVATE CUPOOL_TEST_UBSAN)
endif()

# For plant_faults.py.
set(faulty ${PROJECT_BINARY_DIR}/faulty)
file(CONFIGURE OUTPUT faulty_sharing.cpp CONTENT "#include <src/parts/sharing.cpp>\n")
cupool_add_executable(ipc_faulty SOURCES pages.cpp ${CMAKE_CURRENT_BINARY_DIR}/faulty_sharing.cpp
                      LIBRARIES core_faulty_library cupool_simulator Catch2::Catch2WithMain CUPOOL cupool::headers)
target_compile_definitions(ipc_faulty PRIVATE CUPOOL_ASSERTIONS)
target_include_directories(ipc_faulty BEFORE PRIVATE ${faulty} ${faulty}/include)
target_compile_options(ipc_faulty PRIVATE -w)
set_target_properties(ipc_faulty PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD ON)

cupool_add_test(test_ipc_gpu GPU SOURCES gpu_contexts.cpp gpu_features.cpp gpu_lifetime.cpp kernels.cu)

if(CUPOOL_BUILD_EXAMPLES)
  add_test(NAME "examples: the importer gets the exporter's frames"
           COMMAND ${PROJECT_SOURCE_DIR}/test/support/run-on-gpu.sh sh -c
                   "./ipc_exporter frames.sock & ./ipc_importer frames.sock && wait $!"
           WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  set_tests_properties("examples: the importer gets the exporter's frames"
                       PROPERTIES LABELS gpu SKIP_RETURN_CODE 4 TIMEOUT 300)
endif()
