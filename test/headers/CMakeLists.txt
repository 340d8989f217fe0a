# The target cupool_headers compiles each header on its own: with the host compiler, unless it needs nvcc.
find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${PROJECT_SOURCE_DIR}/include/*.hpp ${PROJECT_SOURCE_DIR}/src/*.hpp)
list(REMOVE_ITEM headers include/cupool/rmm.hpp)  # test/rmm includes it first.
set(internal "^src/|/detail/")
if(CUPOOL_EXPECTED_CCCL)
  # The internal ones stand alone on one CCCL if they do on any.
  list(FILTER headers EXCLUDE REGEX ${internal})
endif()

add_library(cupool_headers OBJECT EXCLUDE_FROM_ALL)
target_link_libraries(cupool_headers PRIVATE cupool::headers cupool_options)
target_compile_options(cupool_headers PRIVATE -O0 $<$<COMPILE_LANG_AND_ID:CXX,GNU>:-Wshadow>)

foreach(header IN LISTS headers)
  string(MAKE_C_IDENTIFIER ${header} source)
  if(header MATCHES /thrust[.]hpp$)
    string(APPEND source .cu)
  else()
    string(APPEND source .cpp)
  endif()
  if(CUPOOL_BATCH AND header MATCHES ${internal})
    list(APPEND chained ${header})
    list(APPEND chain_sources ${source})
  else()
    file(CONFIGURE OUTPUT ${source} CONTENT "#include <${header}>\n")
  endif()
  target_sources(cupool_headers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${source})
endforeach()

# The library compiles its sources together, which would hide a missing include.
if(NOT CUPOOL_BATCH)
  file(GLOB sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/*/*.cpp)
  target_sources(cupool_headers PRIVATE ${sources})
endif()

if(chained)
  list(TRANSFORM headers PREPEND ${PROJECT_SOURCE_DIR}/ OUTPUT_VARIABLE files)
  add_custom_command(OUTPUT chains.stamp BYPRODUCTS ${chain_sources} DEPENDS chains.py ${files}
    COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/chains.py ${CMAKE_CURRENT_BINARY_DIR} ${chained}
    COMMAND ${CMAKE_COMMAND} -E touch chains.stamp)
  add_custom_target(cupool_header_chains DEPENDS chains.stamp)
  add_dependencies(cupool_headers cupool_header_chains)
endif()

# ci/versions sets this. A toolkit's own CCCL easily shadows the one that was asked for.
if(CUPOOL_EXPECTED_CCCL MATCHES "([0-9]+)[.]([0-9]+)")
  foreach(source version.cpp version.cu)
    file(CONFIGURE OUTPUT ${source} CONTENT "#include <cuda/version>
static_assert(CCCL_MAJOR_VERSION == ${CMAKE_MATCH_1} && CCCL_MINOR_VERSION == ${CMAKE_MATCH_2});
static_assert(__cplusplus / 100 == 20${CMAKE_CXX_STANDARD});\n")
    target_sources(cupool_headers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${source})
  endforeach()
endif()

add_test(NAME "headers: each layer uses only what it may" COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/layers.py)
set_tests_properties("headers: each layer uses only what it may" PROPERTIES LABELS host)
