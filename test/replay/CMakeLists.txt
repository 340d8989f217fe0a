cupool_add_test(test_trace SANITIZE SOURCES reader_test.cpp LIBRARIES cupool_trace_reader)
target_compile_definitions(test_trace PRIVATE CUPOOL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
