cupool_add_benchmark(benchmark_allocators SOURCES main.cpp measure.cpp workloads.cpp contenders.cpp stage.cpp kernel.cu
                     LIBRARIES cupool_trace_reader cupool_patterns)
target_compile_definitions(benchmark_allocators PRIVATE CUPOOL_TRACES="${PROJECT_SOURCE_DIR}/benchmarks/traces")

# Each peer brings its own CCCL or runtime, so each is a module that the benchmark loads from beside itself.
set(CUPOOL_PEER_CCCL "" CACHE PATH "The include folder of CCCL 3.2 or later, to compare with its pool")
set(CUPOOL_PEER_RMM "" CACHE PATH "A folder with the librmm and rapids_logger packages, to compare with RMM")
set(CUPOOL_PEER_TORCH "" CACHE PATH "The torch package's folder, to compare with PyTorch's allocator")
option(CUPOOL_PEER_CUB "Compare with CUB's caching allocator" OFF)

function(add_peer name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "INCLUDES;LIBRARIES")
  add_library(peer_${name} MODULE peers/${name}.cpp)
  # Plain -I, so that these come before the toolkit's CCCL.
  target_include_directories(peer_${name} PRIVATE ${arg_INCLUDES} ${PROJECT_SOURCE_DIR}/tools/replay)
  target_link_libraries(peer_${name} PRIVATE ${arg_LIBRARIES} CUDA::cudart_static)
  set_target_properties(peer_${name} PROPERTIES PREFIX "" CXX_VISIBILITY_PRESET hidden
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
  add_dependencies(benchmark_allocators peer_${name})
endfunction()

if(CUPOOL_PEER_CUB)
  add_peer(cub LIBRARIES cupool::headers)
endif()
if(CUPOOL_PEER_CCCL)
  add_peer(cccl INCLUDES ${CUPOOL_PEER_CCCL})
endif()
if(CUPOOL_PEER_RMM)
  set(rmm ${CUPOOL_PEER_RMM}/librmm)
  set(logger ${CUPOOL_PEER_RMM}/rapids_logger)
  add_peer(rmm INCLUDES ${rmm}/include ${rmm}/include/rapids ${logger}/include
           LIBRARIES ${rmm}/lib64/librmm.so ${logger}/lib64/librapids_logger.so)
endif()
if(CUPOOL_PEER_TORCH)
  add_peer(torch INCLUDES ${CUPOOL_PEER_TORCH}/include
           LIBRARIES ${CUPOOL_PEER_TORCH}/lib/libc10_cuda.so ${CUPOOL_PEER_TORCH}/lib/libc10.so)
endif()
