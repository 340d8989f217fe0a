# The heap alone: with assertions, and with no CUDA header in reach.
add_library(heap_headers INTERFACE)
target_include_directories(heap_headers INTERFACE ${PROJECT_SOURCE_DIR}/include)
target_compile_definitions(heap_headers INTERFACE CUPOOL_ASSERTIONS)
file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/heap/*.cpp)
cupool_add_test(test_heap SANITIZE SOURCES heap.cpp model.cpp ${sources} CUPOOL heap_headers)

# For plant_faults.py.
cupool_add_executable(heap_faulty SOURCES heap.cpp model.cpp ${sources} LIBRARIES Catch2::Catch2WithMain CUPOOL heap_headers)
target_include_directories(heap_faulty BEFORE PRIVATE ${PROJECT_BINARY_DIR}/faulty/include ${PROJECT_SOURCE_DIR}/test)
set_target_properties(heap_faulty PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD ON)
