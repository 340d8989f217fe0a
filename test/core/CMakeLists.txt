# What is written against `rig` is compiled once, and linked with the simulated driver and with the GPU.
function(cupool_add_objects name)
  add_library(${name} OBJECT ${ARGN})
  target_compile_definitions(${name} PRIVATE CUPOOL_ASSERTIONS)
  target_include_directories(${name} PUBLIC ${PROJECT_SOURCE_DIR}/test)
  target_link_libraries(${name} PUBLIC cupool::headers cupool_options Catch2::Catch2)
  if(ARGN MATCHES [.]cpp)
    target_precompile_headers(${name} REUSE_FROM cupool_test_prefix)
  endif()
endfunction()

cupool_add_objects(core_subject subject.cpp)
cupool_add_objects(core_conformance conformance.cpp)
cupool_add_objects(core_common streams.cpp graphs.cpp exhaustion.cpp pools.cpp contexts.cpp edges.cpp uses.cpp
                               backlog.cpp driver_behaviour.cpp stress.cpp footprint.cpp budget.cpp backing.cpp
                               pages.cpp plain.cpp groups.cpp buffers.cpp defaults.cpp batches.cpp inheritance.cpp full_card.cpp
                               drop_in.cpp scopes.cpp no_wait.cpp moving_limits.cpp sleep.cpp overflow.cpp checks.cpp checked_programs.cpp
                               per_thread_file.cpp)
cupool_add_objects(core_simulated_only topology.cpp scale.cpp failures.cpp contention.cpp property.cpp
                                       returns.cpp validation.cpp footprint_property.cpp page_limits.cpp page_policy.cpp
                                       machines.cpp growth_failures.cpp batch_costs.cpp drop_in_limits.cpp host_memory.cpp
                                       check_limits.cpp)
cupool_add_objects(core_gpu_only gpu_only.cpp runtime_calls.cpp)
cupool_add_objects(core_scenarios scenarios.cpp)
cupool_add_objects(core_rig_simulated rig_simulated.cpp)
cupool_add_objects(core_rig_gpu rig_gpu.cu)
cupool_batch(core_common core_simulated_only core_gpu_only)
target_compile_options(core_subject PRIVATE $<$<CONFIG:Release>:-O2>)  # It has the hit.
set_target_properties(core_subject core_scenarios PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
target_link_libraries(core_rig_simulated PUBLIC cupool_simulator)
target_link_libraries(core_common PUBLIC cupool_patterns)
target_link_libraries(core_simulated_only PUBLIC cupool_simulator cupool_patterns)
set_source_files_properties(per_thread_file.cpp PROPERTIES COMPILE_DEFINITIONS CUDA_API_PER_THREAD_DEFAULT_STREAM
                                                           SKIP_PRECOMPILE_HEADERS ON)

cupool_add_test(conformance_simulated SANITIZE VERSIONS LIBRARIES core_subject core_conformance core_rig_simulated)
cupool_add_test(conformance_gpu GPU VERSIONS LIBRARIES core_subject core_conformance core_rig_gpu)
cupool_add_test(core_simulated SANITIZE LIBRARIES core_subject core_common core_simulated_only core_rig_simulated)
cupool_add_test(host_failures SOURCES host_failures.cpp LIBRARIES core_subject core_rig_simulated)
cupool_add_test(core_gpu GPU LIBRARIES core_subject core_common core_gpu_only core_rig_gpu)

# Each of these ends, forks or damages its process, so it gets one of its own.
foreach(rig simulated gpu)
  cupool_add_executable(scenario_${rig} LIBRARIES core_subject core_scenarios core_rig_${rig} CUPOOL cupool_asserting)
  foreach(scenario globals fork reset sticky-error first-call-in-capture thread-exit)
    set(name "scenario_${rig}: ${scenario}")
    add_test(NAME "${name}" COMMAND scenario_${rig} ${scenario})
    add_test(NAME "${name}, on pages" COMMAND scenario_${rig} ${scenario})
    set_tests_properties("${name}, on pages" PROPERTIES ENVIRONMENT CUPOOL_BACKING=pages)
    set_tests_properties("${name}" "${name}, on pages" PROPERTIES
                         LABELS $<IF:$<STREQUAL:${rig},gpu>,gpu,host-sanitize> SKIP_RETURN_CODE 4 TIMEOUT 60)
  endforeach()

  add_test(NAME "scenario_${rig}: reset-plain" COMMAND scenario_${rig} reset-plain)
  set_tests_properties("scenario_${rig}: reset-plain" PROPERTIES
                       LABELS $<IF:$<STREQUAL:${rig},gpu>,gpu,host-sanitize> SKIP_RETURN_CODE 4 TIMEOUT 60)

  set(name "scenario_${rig}: checks-at-exit")
  add_test(NAME "${name}" COMMAND scenario_${rig} checks-at-exit)
  set(stack "[^\n]*\n  allocated on stream [^\n]*\n(    [^\n]*\n)*    [^\n]*lose_a_block[^\n]*\n(    [^\n]*\n)*")
  set_tests_properties("${name}" PROPERTIES LABELS $<IF:$<STREQUAL:${rig},gpu>,gpu,host> SKIP_RETURN_CODE 4 TIMEOUT 60
    PASS_REGULAR_EXPRESSION "^cupool: a write past the end${stack}cupool: a leak of 2000 bytes in 2 blocks${stack}$")

  set(name "core_${rig}: the hazards, with large blocks")
  add_test(NAME "${name}" COMMAND core_${rig} ${cupool_catch_options}
           --filenames-as-tags "[#streams],[#graphs],[#contexts],[#edges],[#uses]")
  set_tests_properties("${name}" PROPERTIES LABELS $<IF:$<STREQUAL:${rig},gpu>,gpu,host> SKIP_RETURN_CODE 4
                       ENVIRONMENT CUPOOL_TEST_BLOCK_KIB=3072 TIMEOUT 300)
endforeach()
add_dependencies(cupool_sanitized_tests scenario_simulated)

# ThreadSanitizer does not let the child of a process with threads start any.
add_test(NAME "scenario_simulated: fork-from-worker" COMMAND scenario_simulated fork-from-worker)
set_tests_properties("scenario_simulated: fork-from-worker" PROPERTIES LABELS host TIMEOUT 60)
add_test(NAME "scenario_gpu: fork-from-worker" COMMAND scenario_gpu fork-from-worker)
set_tests_properties("scenario_gpu: fork-from-worker" PROPERTIES LABELS gpu SKIP_RETURN_CODE 4 TIMEOUT 60)

add_test(NAME "scenario: no-driver" COMMAND scenario_simulated no-driver)
set_tests_properties("scenario: no-driver" PROPERTIES LABELS host ENVIRONMENT CUDA_VISIBLE_DEVICES=)

if(TARGET CUDA::nvtx3)
  add_library(profiler_tool MODULE profiler_tool.cpp)
  target_link_libraries(profiler_tool PRIVATE cupool::headers cupool_options)
  add_test(NAME "scenario: growth, waits and trims are NVTX ranges" COMMAND scenario_simulated ranges)
  set_tests_properties("scenario: growth, waits and trims are NVTX ranges" PROPERTIES LABELS host
    ENVIRONMENT NVTX_INJECTION64_PATH=$<TARGET_FILE:profiler_tool>
    PASS_REGULAR_EXPRESSION "grow.*reclaim.*wait for streams.*trim.*wait for the device")
endif()

# A pool knows the tool by its variables, and takes other paths under it.
add_test(NAME "core_simulated: as under compute-sanitizer"
         COMMAND core_simulated --filenames-as-tags
                 "[#streams],[#graphs],[#exhaustion],[#pools],[#uses],[#stress],[#budget],[#backing],[#plain],[#groups],[#buffers],[#scopes],[#no_wait],[#moving_limits],[#sleep],[#overflow]")
set_tests_properties("core_simulated: as under compute-sanitizer" PROPERTIES
                     LABELS host ENVIRONMENT NV_SANITIZER_INJECTION_SIMULATED=1)

add_test(NAME "core_gpu: compute-sanitizer reports misuse and nothing else"
         COMMAND ${PROJECT_SOURCE_DIR}/test/support/run-on-gpu.sh ${CMAKE_CURRENT_SOURCE_DIR}/sanitizer.sh
                 $<TARGET_FILE:scenario_gpu> $<TARGET_FILE:conformance_gpu> $<TARGET_FILE:core_gpu>
                 $<TARGET_FILE:test_adapters>)
set_tests_properties("core_gpu: compute-sanitizer reports misuse and nothing else" PROPERTIES
                     LABELS gpu SKIP_RETURN_CODE 4 TIMEOUT 600)

# For plant_faults.py: only the library and the hit are built again, from its broken copy, and are linked first.
set(faulty ${PROJECT_BINARY_DIR}/faulty)
file(CONFIGURE OUTPUT faulty_pools.cpp CONTENT "#include <src/parts/pools.cpp>\n")
cupool_add_objects(core_faulty_library EXCLUDE_FROM_ALL subject.cpp ${CMAKE_CURRENT_BINARY_DIR}/faulty_pools.cpp)
target_include_directories(core_faulty_library BEFORE PRIVATE ${faulty} ${faulty}/include)
target_compile_options(core_faulty_library PRIVATE -w -O1)
cupool_add_executable(core_faulty LIBRARIES core_faulty_library core_conformance core_common core_simulated_only
                                            core_rig_simulated Catch2::Catch2WithMain CUPOOL cupool::headers)
cupool_add_executable(scenario_faulty LIBRARIES core_faulty_library core_scenarios core_rig_simulated
                      CUPOOL cupool::headers)
cupool_add_executable(host_failures_faulty SOURCES host_failures.cpp
                      LIBRARIES core_faulty_library core_rig_simulated Catch2::Catch2WithMain CUPOOL cupool::headers)
target_compile_definitions(host_failures_faulty PRIVATE CUPOOL_ASSERTIONS)
set_target_properties(core_faulty scenario_faulty host_failures_faulty PROPERTIES EXCLUDE_FROM_ALL ON EXPORT_COMPILE_COMMANDS OFF)
set_target_properties(core_faulty_library PROPERTIES EXPORT_COMPILE_COMMANDS OFF DISABLE_PRECOMPILE_HEADERS ON)

find_package(Python3 3.11 COMPONENTS Interpreter)
if(Python3_FOUND)
  set(name "faults: only a failure that the fault causes is a catch")
  add_test(NAME "${name}" COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/plant_faults_test.py)
  set_tests_properties("${name}" PROPERTIES LABELS host)
endif()
