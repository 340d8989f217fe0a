include("${CMAKE_CURRENT_LIST_DIR}/cupool-dependencies.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/cupool-targets.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/cupool-compiled.cmake")

get_target_property(cupool_headers cupool::cupool INTERFACE_INCLUDE_DIRECTORIES)
cupool_define_compiled("${cupool_headers}")
unset(cupool_headers)
