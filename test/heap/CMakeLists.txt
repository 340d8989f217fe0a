# The heap alone: header-only, with assertions, and with no CUDA header in reach.
add_library(heap_headers INTERFACE)
target_include_directories(heap_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(heap_headers INTERFACE CUPOOL_ASSERTIONS)
cupool_add_test(test_heap SANITIZE SOURCES heap.cpp model.cpp CUPOOL heap_headers)
