# The target cupool_headers compiles each header on its own: with the host compiler, unless it needs nvcc.
find_package(Python3 3.9 REQUIRED COMPONENTS Interpreter)
file(GLOB_RECURSE headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}
     ${PROJECT_SOURCE_DIR}/include/*.hpp ${PROJECT_SOURCE_DIR}/src/*.hpp ${PROJECT_SOURCE_DIR}/src/*.cpp)
list(REMOVE_ITEM headers include/cupool/rmm.hpp src/cupool.cpp)  # test/rmm includes the first alone.
list(FILTER headers EXCLUDE REGEX ^src/parts/)
if(CUPOOL_BATCH)  # No user includes an internal one.
  list(FILTER headers EXCLUDE REGEX "^src/|/detail/")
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
  file(CONFIGURE OUTPUT ${source} CONTENT "#include <${header}>\n")
  target_sources(cupool_headers PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${source})
endforeach()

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

# Otherwise only a GPU's driver would compile this text.
set(kernel ${PROJECT_SOURCE_DIR}/src/driver/sweep_kernel.hpp)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${kernel})
file(READ ${kernel} text)
string(REGEX REPLACE ".*R\"ptx[(](.*)[)]ptx\".*" "\\1" text "${text}")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/sweep.ptx "${text}")
foreach(gpu sm_75 sm_120)
  set(name "headers: the kernel of the checks compiles for ${gpu}")
  add_test(NAME "${name}" COMMAND ${CMAKE_CUDA_COMPILER} -cubin -arch=${gpu} -Xptxas --warning-as-error sweep.ptx -o ${gpu}.cubin)
  set_tests_properties("${name}" PROPERTIES LABELS host)
endforeach()
