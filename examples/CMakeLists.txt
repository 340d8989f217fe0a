# cupool_add_example(<name> SOURCES <file>... [LIBRARIES <target>...])
function(cupool_add_example name)
  cupool_add_executable(${name} ${ARGN})
endfunction()

# Each example checks its own result, so it is a test too.
foreach(source pipeline.cu compare.cu containers.cpp cub.cu libcudacxx.cu thrust.cu)
  cmake_path(GET source STEM name)
  cupool_add_example(example_${name} SOURCES ${source})
  if(CUPOOL_BUILD_TESTS)
    add_test(NAME "example: ${name}"
             COMMAND ${PROJECT_SOURCE_DIR}/test/support/run-on-gpu.sh $<TARGET_FILE:example_${name}>)
    set_tests_properties("example: ${name}" PROPERTIES LABELS gpu SKIP_RETURN_CODE 4 TIMEOUT 120)
  endif()
endforeach()

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/ipc/CMakeLists.txt)
  add_subdirectory(ipc)
endif()
