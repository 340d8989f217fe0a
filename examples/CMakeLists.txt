# cupool_add_example(<name> SOURCES <file>... [LIBRARIES <target>...])
function(cupool_add_example name)
  cupool_add_executable(${name} ${ARGN})
endfunction()

# Each example checks its own result, so it is a test too.
set(sources pipeline.cu compare.cu containers.cpp cub.cu libcudacxx.cu thrust.cu default_pool.cpp growing_buffer.cpp
            graph_group.cpp plain.cpp runtime.cpp native_pool.cpp query_server.cu)
if(CUPOOL_HAS_RMM)
  list(APPEND sources rmm.cpp)
endif()
foreach(source IN LISTS sources)
  cmake_path(GET source STEM name)
  cupool_add_example(example_${name} SOURCES ${source})
  if(CUPOOL_BUILD_TESTS)
    add_test(NAME "example: ${name}"
             COMMAND ${PROJECT_SOURCE_DIR}/test/support/run-on-gpu.sh $<TARGET_FILE:example_${name}>)
    set_tests_properties("example: ${name}" PROPERTIES LABELS gpu SKIP_RETURN_CODE 4 TIMEOUT 120)
  endif()
endforeach()
if(CUPOOL_HAS_RMM)
  cupool_use_rmm(example_rmm)
endif()

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/ipc/CMakeLists.txt)
  add_subdirectory(ipc)
endif()
