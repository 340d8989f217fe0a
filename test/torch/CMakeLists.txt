# The engine behind the PyTorch backend, on the simulated driver. python/tests runs it under PyTorch on a GPU.
cupool_add_test(test_torch SANITIZE SOURCES ordinary.cpp private_pools.cpp random_jobs.cpp shared_pages.cpp LIBRARIES cupool_simulator)
target_include_directories(test_torch PRIVATE ${PROJECT_SOURCE_DIR}/python/native
                                              ${PROJECT_SOURCE_DIR}/python/src/cupool/_backend)
set_target_properties(test_torch PROPERTIES UNITY_BUILD ON)  # The engine's headers are most of each file.
