# cupool_add_example(<name> SOURCES <file>... [LIBRARIES <target>...])
function(cupool_add_example name)
  cupool_add_executable(${name} ${ARGN})
endfunction()

if(EXISTS ${CMAKE_CURRENT_SOURCE_DIR}/ipc/CMakeLists.txt)
  add_subdirectory(ipc)
endif()
