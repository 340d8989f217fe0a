find_package(Catch2 3.5 QUIET PATHS ${cupool_deps}/catch2)
if(NOT Catch2_FOUND)
  include(FetchContent)
  FetchContent_Declare(Catch2 GIT_REPOSITORY https://github.com/catchorg/Catch2.git GIT_TAG v3.6.0
                       GIT_SHALLOW ON SYSTEM)
  FetchContent_MakeAvailable(Catch2)
  list(APPEND CMAKE_MODULE_PATH ${catch2_SOURCE_DIR}/extras)
endif()
include(Catch)

# What the tests link, unless they say otherwise.
cupool_add_library(cupool_asserting STATIC ${PROJECT_SOURCE_DIR}/src)
target_compile_definitions(cupool_asserting PUBLIC CUPOOL_ASSERTIONS)
target_link_libraries(cupool_asserting PRIVATE cupool_options)
target_compile_options(cupool_asserting PRIVATE $<$<CONFIG:Release>:-O1>)
cupool_batch(cupool_asserting)

# Optimising the tests themselves only slows their build.
add_compile_options($<$<COMPILE_LANGUAGE:CXX>:-O0>)
set(CMAKE_CUDA_FLAGS_RELEASE -O0)

# Other projects' headers take most of a test file's build. clang-tidy does without this, and so finds a missing include.
file(CONFIGURE OUTPUT empty.cpp CONTENT "")
add_library(cupool_test_prefix OBJECT EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/empty.cpp)
target_link_libraries(cupool_test_prefix PRIVATE cupool::headers cupool_options Catch2::Catch2)
target_precompile_headers(cupool_test_prefix PRIVATE <catch2/catch_test_macros.hpp> <catch2/generators/catch_generators.hpp>
  <catch2/matchers/catch_matchers_string.hpp> <cuda/memory_resource> <cuda/std/mdspan> <cuda/std/span>
  <deque> <filesystem> <functional> <list> <map> <memory_resource> <mutex> <random> <set> <sstream> <thread>)

# Catch2 exits with the number of failed checks, and 4 would pass for a skip.
set(cupool_catch_options --abortx 3)

add_custom_target(cupool_sanitized_tests)
add_custom_target(cupool_version_tests)

# cupool_add_test(<name> [GPU | SANITIZE] [VERSIONS] [ONLY <filter>] SOURCES <file>... [LIBRARIES <target>...] [CUPOOL <target>])
# A Catch2 program whose cases each become a CTest test. SANITIZE marks the host tests that ci/sanitize runs, and
# VERSIONS the tests that ci/versions runs on every CCCL. The label spells these out, as in host-sanitize-versions.
function(cupool_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GPU;SANITIZE;VERSIONS" "CUPOOL;ONLY" "SOURCES;LIBRARIES")
  if(NOT arg_CUPOOL)
    set(arg_CUPOOL cupool_asserting)
  endif()
  cupool_add_executable(${name} SOURCES ${arg_SOURCES} LIBRARIES ${arg_LIBRARIES} Catch2::Catch2WithMain
                        CUPOOL ${arg_CUPOOL})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/test)
  if(arg_SOURCES MATCHES [.]cpp AND arg_CUPOOL STREQUAL cupool_asserting)
    target_precompile_headers(${name} REUSE_FROM cupool_test_prefix)
  endif()
  if(arg_SOURCES MATCHES "[.]cpp;.*[.]cpp")
    cupool_batch(${name})
  endif()
  set(label host)
  if(arg_GPU)
    set(label gpu)
  elseif(arg_SANITIZE)
    string(APPEND label -sanitize)
    add_dependencies(cupool_sanitized_tests ${name})
  endif()
  if(arg_VERSIONS)
    string(APPEND label -versions)
    add_dependencies(cupool_version_tests ${name})
  endif()
  catch_discover_tests(${name} TEST_PREFIX "${name}: " DISCOVERY_MODE PRE_TEST EXTRA_ARGS ${cupool_catch_options}
                       TEST_SPEC ${arg_ONLY} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 4 TIMEOUT 300)
endfunction()

foreach(part core heap adapters rmm packaging replay ipc torch headers docs)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
