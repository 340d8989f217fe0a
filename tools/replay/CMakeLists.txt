if(NOT CUPOOL_HAS_REPLAY)
  return()
endif()

add_library(cupool_trace_reader STATIC trace_reader.cpp)
target_include_directories(cupool_trace_reader PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_compile_features(cupool_trace_reader PUBLIC cxx_std_17)
target_link_libraries(cupool_trace_reader PRIVATE cupool_options cupool_unpackers Iconv::Iconv)
target_include_directories(cupool_trace_reader PUBLIC ${PROJECT_SOURCE_DIR}/include)  # Only detail/base, which needs no CUDA.

if(CUPOOL_BUILD_TOOLS OR CUPOOL_BUILD_TESTS)
  cupool_add_executable(cupool-replay SOURCES command_line.cpp json.cpp main.cpp replay.cpp report.cpp scope_summary.cpp
                                summary.cpp
                        LIBRARIES cupool_trace_reader cupool_simulator CLI11::CLI11 nlohmann_json::nlohmann_json Iconv::Iconv)
  target_compile_definitions(cupool-replay PRIVATE CUPOOL_REPLAY_VERSION="${PROJECT_VERSION}")
  cupool_batch(cupool-replay)
  # Each runs once, and its library is slow to optimise.
  set_source_files_properties(command_line.cpp json.cpp PROPERTIES COMPILE_OPTIONS -O0)
  # It calls only the driver, which it loads at run time.
  set_target_properties(cupool-replay PROPERTIES CUDA_RUNTIME_LIBRARY None)
endif()
if(CUPOOL_BUILD_TOOLS AND CUPOOL_INSTALL)
  install(TARGETS cupool-replay)
endif()
