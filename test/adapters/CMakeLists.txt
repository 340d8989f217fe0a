set(sources ${CMAKE_CURRENT_SOURCE_DIR}/cccl.cu ${CMAKE_CURRENT_SOURCE_DIR}/thrust.cu)
# Where they run, each file keeps kernels of its own. CMake before 3.31 batches no CUDA.
if(CUPOOL_BATCH AND CUPOOL_NO_GPU)
  list(TRANSFORM sources REPLACE ".+" "#include \"\\0\"\n")
  string(JOIN "" includes ${sources})
  set(sources ${CMAKE_CURRENT_BINARY_DIR}/unity_adapters.cu)
  file(CONFIGURE OUTPUT ${sources} CONTENT "${includes}")
endif()
cupool_add_test(test_adapters GPU VERSIONS SOURCES ${sources})
cupool_add_test(test_containers SANITIZE VERSIONS SOURCES containers.cpp LIBRARIES cupool_simulator)

function(add_misuse number adapter promise)
  add_library(misuse_${number} OBJECT EXCLUDE_FROM_ALL misuse.cpp)
  target_link_libraries(misuse_${number} PRIVATE cupool::headers)
  target_compile_definitions(misuse_${number} PRIVATE MISUSE=${number})
  set_target_properties(misuse_${number} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME "misuse: ${promise}" COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} -t misuse_${number})
  set_tests_properties("misuse: ${promise}" PROPERTIES LABELS host RESOURCE_LOCK build_folder
    PASS_REGULAR_EXPRESSION "error[^\n]*cupool: ${adapter} needs memory that the CPU can reach")
endfunction()

add_misuse(1 host_allocator "host_allocator says why it refuses a device resource type")
add_misuse(2 host_allocator "host_allocator says why it refuses a device resource")
add_misuse(3 pmr_resource "pmr_resource says why it refuses a device resource")
