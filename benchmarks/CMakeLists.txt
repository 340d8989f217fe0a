find_package(benchmark QUIET PATHS ${cupool_deps}/benchmark)
if(NOT benchmark_FOUND)
  include(FetchContent)
  set(BENCHMARK_ENABLE_TESTING OFF)
  set(BENCHMARK_ENABLE_INSTALL OFF)
  FetchContent_Declare(benchmark GIT_REPOSITORY https://github.com/google/benchmark.git GIT_TAG v1.8.4
                       GIT_SHALLOW ON SYSTEM)
  FetchContent_MakeAvailable(benchmark)
endif()

# A shared Google Benchmark is copied beside the programs, so that <build>/bin can move to a GPU machine.
get_target_property(benchmark_type benchmark::benchmark TYPE)
add_custom_target(cupool_benchmark_runtime)
if(benchmark_type STREQUAL SHARED_LIBRARY)
  add_custom_command(TARGET cupool_benchmark_runtime POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy_if_different $<TARGET_FILE:benchmark::benchmark>
            ${PROJECT_BINARY_DIR}/bin/$<TARGET_SONAME_FILE_NAME:benchmark::benchmark>)
endif()

# cupool_add_benchmark(<name> SOURCES <file>... [LIBRARIES <target>...]): the sources bring main().
function(cupool_add_benchmark name)
  cupool_add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE benchmark::benchmark)
  set_target_properties(${name} PROPERTIES BUILD_RPATH "$ORIGIN;$ORIGIN/rmm")
  add_dependencies(${name} cupool_benchmark_runtime)
endfunction()

foreach(part core programs loads idioms thrust ipc replay checks)
  add_subdirectory(${part})
endforeach()
