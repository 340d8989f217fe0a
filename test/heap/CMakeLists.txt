# The heap alone: with assertions, and with no CUDA header in reach.
add_library(heap_headers INTERFACE)
target_include_directories(heap_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(heap_headers INTERFACE CUPOOL_ASSERTIONS)
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/heap/*.cpp)
cupool_add_test(test_heap SANITIZE SOURCES heap.cpp model.cpp ${sources} CUPOOL heap_headers)
