if(NOT CUPOOL_HAS_REPLAY)
  return()
endif()

cupool_add_test(test_trace SANITIZE SOURCES last_row_test.cpp reader_test.cpp recorder_test.cpp scope_reader_test.cpp
                LIBRARIES cupool_trace_reader cupool_simulator)
target_compile_definitions(test_trace PRIVATE CUPOOL_SOURCE_DIR="${PROJECT_SOURCE_DIR}")

cupool_add_test(test_trace_gpu GPU SOURCES recorder_gpu_test.cpp LIBRARIES cupool_trace_reader)

find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
function(add_program_test name script class label)
  add_test(NAME ${name} COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/${script} ${class})
  set_tests_properties(${name} PROPERTIES LABELS ${label} SKIP_RETURN_CODE 4 TIMEOUT 300
                                          ENVIRONMENT CUPOOL_REPLAY=$<TARGET_FILE:cupool-replay>)
endfunction()
add_program_test("cupool-replay: in simulation" program_test.py Simulated host)
add_program_test("cupool-replay: a trace that release 1.0 wrote is read whole" program_test.py Stored host)
add_program_test("cupool-replay: scopes" scopes_test.py Scopes host)
add_program_test("cupool-replay: on the GPU" program_test.py OnGpu gpu)
