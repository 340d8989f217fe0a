# Defines cupool::dependencies, all that the library needs from outside. This file is installed too, so that a
# consumer gets its own toolkit and CCCL and not the ones that the package was made with.
if(TARGET cupool::dependencies)
  return()
endif()

find_package(CUDAToolkit 12.9 REQUIRED)

# In order: a CCCL that the project already has, CCCL_DIR, CCCL_ROOT or CMAKE_PREFIX_PATH, the toolkit's own.
if(NOT TARGET CCCL::CCCL)
  find_package(CCCL CONFIG QUIET HINTS "${CUDAToolkit_LIBRARY_DIR}/cmake" "${CUDAToolkit_TARGET_DIR}"
                                       "${CUDAToolkit_BIN_DIR}/..")
endif()

add_library(cupool::dependencies INTERFACE IMPORTED GLOBAL)
# Not Threads::Threads, which a project whose only language is CUDA cannot find.
target_link_libraries(cupool::dependencies INTERFACE ${CMAKE_DL_LIBS} pthread CUDA::toolkit)

if(TARGET CCCL::CCCL)
  target_link_libraries(cupool::dependencies INTERFACE CCCL::CCCL)
else()
  # A toolkit without CCCL's CMake files. CUDA 13 keeps the headers in a folder that only nvcc searches.
  foreach(cupool_include IN LISTS CUDAToolkit_INCLUDE_DIRS)
    if(EXISTS "${cupool_include}/cccl")
      target_include_directories(cupool::dependencies INTERFACE "${cupool_include}/cccl")
    endif()
  endforeach()
endif()

# Up to CCCL 3.1 this unlocks <cuda/memory_resource>, and must be set before the first CCCL header.
target_compile_definitions(cupool::dependencies INTERFACE LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE)

# The runtime follows the consuming target's CUDA_RUNTIME_LIBRARY: Static (the default), Shared or None.
# The driver is never linked: cupool loads it at first use, so that programs start without one.
set(cupool_runtime "$<UPPER_CASE:$<TARGET_PROPERTY:CUDA_RUNTIME_LIBRARY>>")
target_link_libraries(cupool::dependencies INTERFACE
  "$<$<STREQUAL:${cupool_runtime},SHARED>:CUDA::cudart>"
  "$<$<OR:$<STREQUAL:${cupool_runtime},STATIC>,$<STREQUAL:${cupool_runtime},>>:CUDA::cudart_static>")
unset(cupool_runtime)
