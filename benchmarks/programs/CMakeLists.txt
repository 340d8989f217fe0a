add_library(programs_providers STATIC providers.cpp)
target_link_libraries(programs_providers PRIVATE cupool::cupool cupool_options)

cupool_add_benchmark(benchmark_programs SOURCES main.cpp join.cu loop.cu search.cu solver.cu upload.cu
                     LIBRARIES programs_providers)

if(CUPOOL_HAS_RMM)
  # RMM brings its own CCCL, so it gets a library that exports one function.
  add_library(programs_rmm SHARED rmm.cpp)
  cupool_use_rmm(programs_rmm)
  target_link_libraries(programs_rmm PRIVATE CUDA::cudart_static cupool_options)
  set_target_properties(programs_rmm PROPERTIES CXX_VISIBILITY_PRESET hidden
                        LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin/rmm)
  # So that <build>/bin can move to a GPU machine.
  add_custom_command(TARGET programs_rmm POST_BUILD
    COMMAND ${CMAKE_COMMAND} -E copy_if_different ${cupool_rmm}/librmm/lib64/librmm.so
            ${cupool_rmm}/rapids_logger/lib64/librapids_logger.so $<TARGET_FILE_DIR:programs_rmm>)
  target_link_libraries(programs_providers PRIVATE programs_rmm)
  target_compile_definitions(programs_providers PRIVATE CUPOOL_WITH_RMM)
endif()
