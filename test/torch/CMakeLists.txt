# The engine behind the PyTorch backend, on the simulated driver. python/tests runs it under PyTorch on a GPU.
set(sources checks.cpp graph_scratch.cpp late_order.cpp mem_pools.cpp neighbours.cpp ordinary.cpp pinned.cpp private_pools.cpp
            random_jobs.cpp regions.cpp shared_pages.cpp)
set(interface ${PROJECT_SOURCE_DIR}/python/src/cupool/_backend)
cupool_add_test(test_torch SANITIZE SOURCES ${sources} LIBRARIES cupool_simulator)
target_include_directories(test_torch PRIVATE ${PROJECT_SOURCE_DIR}/python/native ${interface})

# For plant_faults.py.
set(faulty ${PROJECT_BINARY_DIR}/faulty)
file(CONFIGURE OUTPUT faulty_sharing.cpp CONTENT "#include <src/parts/sharing.cpp>\n")
cupool_add_executable(torch_faulty SOURCES ${sources} ${CMAKE_CURRENT_BINARY_DIR}/faulty_sharing.cpp
                      LIBRARIES core_faulty_library cupool_simulator Catch2::Catch2WithMain CUPOOL cupool::headers)
target_compile_definitions(torch_faulty PRIVATE CUPOOL_ASSERTIONS)
target_include_directories(torch_faulty BEFORE PRIVATE ${faulty} ${faulty}/include ${faulty}/python/native ${interface})
target_compile_options(torch_faulty PRIVATE -w)
set_target_properties(torch_faulty PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF UNITY_BUILD ON)
