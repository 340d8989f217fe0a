# What release 1.0 has put into the world must go on working. Never change these two files:
#   1.0.tar.xz  its include/ and examples/, from commit 560b46e
#   1.0.csv     a trace that it wrote
set(frozen ${CMAKE_CURRENT_BINARY_DIR}/1.0)
file(ARCHIVE_EXTRACT INPUT ${CMAKE_CURRENT_SOURCE_DIR}/1.0.tar.xz DESTINATION ${frozen})

add_library(cupool_released INTERFACE)
target_include_directories(cupool_released INTERFACE ${frozen}/include)
target_link_libraries(cupool_released INTERFACE cupool::dependencies)

function(add_frozen_program name source headers)
  add_executable(${name} ${ARGN} ${source})
  target_link_libraries(${name} PRIVATE ${headers} cupool_options)
  target_compile_options(${name} PRIVATE -O0)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

# Whether today's examples/ has the same source, with the same headers of its own.
function(is_unchanged source result)
  file(GLOB_RECURSE files RELATIVE ${frozen} ${frozen}/examples/*.hpp ${frozen}/examples/*.cuh)
  file(RELATIVE_PATH source ${frozen} ${source})
  set(${result} OFF PARENT_SCOPE)
  foreach(file IN LISTS source files)
    if(NOT EXISTS ${PROJECT_SOURCE_DIR}/${file})
      return()
    endif()
    file(SHA256 ${frozen}/${file} then)
    file(SHA256 ${PROJECT_SOURCE_DIR}/${file} now)
    if(NOT then STREQUAL now)
      return()
    endif()
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/${file})
  endforeach()
  set(${result} ON PARENT_SCOPE)
endfunction()

# Its examples against today's headers, for ci/released. Today's build of an unchanged one stands for it.
add_custom_target(cupool_released_examples)
file(GLOB_RECURSE examples ${frozen}/examples/*.cu ${frozen}/examples/*.cpp)
foreach(source IN LISTS examples)
  cmake_path(GET source STEM name)
  # Header-only builds are slow, so one of each compiler stands for all.
  set(library cupool_static)
  if(name MATCHES "^(containers|exporter)$")
    set(library cupool::cupool)
  endif()
  is_unchanged(${source} unchanged)
  if(unchanged AND CUPOOL_BUILD_EXAMPLES AND library STREQUAL cupool_static)
    set(program example_${name})
    if(source MATCHES /examples/ipc/[^/]+$)
      set(program ipc_${name})
    endif()
  else()
    set(program released_example_${name})
    add_frozen_program(${program} ${source} ${library} EXCLUDE_FROM_ALL)
  endif()
  add_dependencies(cupool_released_examples ${program})
endforeach()

if(CUPOOL_HAS_REPLAY)
  find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
  add_test(NAME "released: a trace of 1.0 is read whole"
           COMMAND Python3::Interpreter -B ${PROJECT_SOURCE_DIR}/test/replay/program_test.py Released)
  set_tests_properties("released: a trace of 1.0 is read whole" PROPERTIES LABELS host-released
                       ENVIRONMENT CUPOOL_REPLAY=$<TARGET_FILE:cupool-replay>)
endif()

# Its exporter and importer, on its own headers, each with today's as the peer.
if(CUPOOL_BUILD_EXAMPLES)
  add_frozen_program(released_exporter ${frozen}/examples/ipc/exporter.cu cupool_released)
  add_frozen_program(released_importer ${frozen}/examples/ipc/importer.cu cupool_released)
  if(CUPOOL_NO_GPU)
    set_target_properties(released_exporter released_importer PROPERTIES EXCLUDE_FROM_ALL ON)
  else()
    add_dependencies(cupool_released_examples released_exporter released_importer ipc_exporter ipc_importer)
  endif()
  foreach(pair "released_exporter;ipc_importer" "ipc_exporter;released_importer")
    list(POP_FRONT pair exporter importer)
    set(name "released: ${exporter} sends its frames to ${importer}")
    add_test(NAME ${name} WORKING_DIRECTORY ${PROJECT_BINARY_DIR}/bin
             COMMAND ${PROJECT_SOURCE_DIR}/test/support/run-on-gpu.sh sh -c
                     "./${exporter} ${exporter}.sock & ./${importer} ${exporter}.sock && wait $!")
    set_tests_properties(${name} PROPERTIES LABELS gpu-released SKIP_RETURN_CODE 4 TIMEOUT 300)
  endforeach()
endif()
