cupool_add_benchmark(benchmark_programs SOURCES main.cpp providers.cpp join.cu loop.cu search.cu solver.cu upload.cu)

if(CUPOOL_HAS_RMM)
  # RMM brings its own CCCL, so it gets a library that exports one function.
  add_library(programs_rmm SHARED rmm.cpp)
  cupool_use_rmm(programs_rmm)
  target_link_libraries(programs_rmm PRIVATE CUDA::cudart_static cupool_options)
  set_target_properties(programs_rmm PROPERTIES CXX_VISIBILITY_PRESET hidden
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/rmm)
  target_link_libraries(benchmark_programs PRIVATE programs_rmm)
  target_compile_definitions(benchmark_programs PRIVATE CUPOOL_WITH_RMM)
endif()
