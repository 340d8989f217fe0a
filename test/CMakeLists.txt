find_package(Catch2 3.5 QUIET PATHS ${cupool_deps}/catch2)
if(NOT Catch2_FOUND)
  include(FetchContent)
  FetchContent_Declare(Catch2 GIT_REPOSITORY https://github.com/catchorg/Catch2.git GIT_TAG v3.6.0
                       GIT_SHALLOW ON SYSTEM)
  FetchContent_MakeAvailable(Catch2)
  list(APPEND CMAKE_MODULE_PATH ${catch2_SOURCE_DIR}/extras)
endif()
include(Catch)

add_custom_target(cupool_sanitized_tests)

# cupool_add_test(<name> [GPU | SANITIZE] SOURCES <file>... [LIBRARIES <target>...])
# A Catch2 program whose cases each become a CTest test, labelled gpu, host-sanitize or host. SANITIZE marks
# the host tests that the sanitizer presets build and run.
function(cupool_add_test name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "GPU;SANITIZE" "" "SOURCES;LIBRARIES")
  cupool_add_executable(${name} SOURCES ${arg_SOURCES} LIBRARIES ${arg_LIBRARIES} Catch2::Catch2WithMain)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/test)
  if(arg_GPU)
    set(label gpu)
  elseif(arg_SANITIZE)
    set(label host-sanitize)
    add_dependencies(cupool_sanitized_tests ${name})
  else()
    set(label host)
  endif()
  catch_discover_tests(${name} TEST_PREFIX "${name}: " DISCOVERY_MODE PRE_TEST
                       PROPERTIES LABELS ${label} SKIP_RETURN_CODE 4 TIMEOUT 300)
endfunction()

foreach(part core adapters packaging replay ipc headers docs)
  if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/${part}/CMakeLists.txt)
    add_subdirectory(${part})
  endif()
endforeach()
