include("${CMAKE_CURRENT_LIST_DIR}/cupool-dependencies.cmake")
include("${CMAKE_CURRENT_LIST_DIR}/cupool-targets.cmake")
