add_library(cupool_simulator STATIC driver.cpp driver_kernel.cpp driver_pages.cpp driver_plain.cpp driver_pools.cpp machine.cpp)
target_include_directories(cupool_simulator PUBLIC ${PROJECT_SOURCE_DIR}/tools)
# Whoever links this also links one build of the library.
target_link_libraries(cupool_simulator PUBLIC cupool::headers PRIVATE cupool_options)
cupool_batch(cupool_simulator)
