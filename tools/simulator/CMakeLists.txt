add_library(cupool_simulator STATIC driver.cpp driver_pools.cpp machine.cpp)
target_include_directories(cupool_simulator PUBLIC ${PROJECT_SOURCE_DIR}/tools)
target_link_libraries(cupool_simulator PUBLIC cupool::cupool PRIVATE cupool_options)
