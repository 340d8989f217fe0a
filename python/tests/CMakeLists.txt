# The simulated driver as a library that the tests can load. It is no part of the wheel.
cmake_minimum_required(VERSION 3.25)
project(cupool_python_tests LANGUAGES CXX)

set(root ${PROJECT_SOURCE_DIR}/../..)
add_subdirectory(${root} library)

file(GLOB simulator CONFIGURE_DEPENDS ${root}/tools/simulator/*.cpp)
add_library(simulated_gpu MODULE simulated_gpu.cpp simulated_torch.cpp ${simulator})
target_include_directories(simulated_gpu PRIVATE ${root} ${root}/tools ${root}/python/src/cupool/_backend)
target_link_libraries(simulated_gpu PRIVATE cupool::cupool)
set_target_properties(simulated_gpu PROPERTIES CUDA_RUNTIME_LIBRARY None UNITY_BUILD ON)
