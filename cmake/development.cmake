# Settings and helpers for the project's own programs. Nothing here reaches a consumer.

option(CUPOOL_WERROR "Treat warnings in the project's own programs as errors" OFF)
option(CUPOOL_BATCH "Compile the sources of a test program or tool together" OFF)
option(CUPOOL_NO_GPU "Build the benchmarks only on request" OFF)
set(CUPOOL_SANITIZE "" CACHE STRING "Value of -fsanitize for host code, such as address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

foreach(language CXX CUDA)
  if(NOT CMAKE_${language}_STANDARD)
    set(CMAKE_${language}_STANDARD 17)
  endif()
  set(CMAKE_${language}_EXTENSIONS OFF)
endforeach()

find_program(CUPOOL_CCACHE ccache)
if(CUPOOL_CCACHE AND NOT DEFINED CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${CUPOOL_CCACHE})
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CUPOOL_CCACHE})
endif()

if(CUPOOL_BUILD_TESTS OR CUPOOL_BUILD_EXAMPLES OR CUPOOL_BUILD_BENCHMARKS)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    execute_process(COMMAND nvidia-smi -L RESULT_VARIABLE no_gpu OUTPUT_QUIET ERROR_QUIET)
    if(no_gpu)
      set(CMAKE_CUDA_ARCHITECTURES 90 CACHE STRING "CUDA architectures")
    else()
      set(CMAKE_CUDA_ARCHITECTURES native CACHE STRING "CUDA architectures")
    endif()
  endif()
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  enable_language(CUDA)
  if(CMAKE_VERSION VERSION_LESS 3.25.2)  # It would drop a request for C++20 in silence.
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    list(APPEND CMAKE_CUDA_COMPILE_FEATURES cuda_std_20)
  endif()
endif()

# Where ci/setup puts what the system lacks.
if(DEFINED ENV{CUPOOL_DEPS})
  set(cupool_deps $ENV{CUPOOL_DEPS})
else()
  set(cupool_deps ${PROJECT_SOURCE_DIR}/.deps)
endif()

# cupool_use_rmm(<target>): RMM from its Python package, with the CCCL that it brings. Needs CUPOOL_HAS_RMM.
set(cupool_rmm ${cupool_deps}/rmm)
if(EXISTS ${cupool_rmm}/.installed AND CUDAToolkit_VERSION_MAJOR EQUAL 13 AND NOT CUPOOL_SANITIZE AND NOT CUPOOL_EXPECTED_CCCL)
  set(CUPOOL_HAS_RMM ON)
endif()
function(cupool_use_rmm target)
  # Plain -I, so that these come before the toolkit's CCCL.
  target_include_directories(${target} BEFORE PRIVATE ${cupool_rmm}/librmm/include ${cupool_rmm}/librmm/include/rapids
                             ${cupool_rmm}/rapids_logger/include)
  target_link_libraries(${target} PUBLIC -Wl,--push-state,--no-as-needed ${cupool_rmm}/librmm/lib64/librmm.so
                        ${cupool_rmm}/rapids_logger/lib64/librapids_logger.so -Wl,--pop-state)
endfunction()

# Warnings, sanitizers and <src/...>: every target of the project links this.
add_library(cupool_options INTERFACE)
target_include_directories(cupool_options INTERFACE ${PROJECT_SOURCE_DIR})
target_compile_options(cupool_options INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
  "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;--extended-lambda>")
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  # g++ collects its garbage only above 1 GiB, which makes it quicker and changes nothing in its output.
  set(cupool_quick_compiler --param=ggc-min-heapsize=1048576)
  target_compile_options(cupool_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cupool_quick_compiler}>")
  if(NOT CMAKE_CUDA_HOST_COMPILER MATCHES clang)
    set(cupool_quick_nvcc -Xcompiler=${cupool_quick_compiler})
    target_compile_options(cupool_options INTERFACE "$<$<COMPILE_LANGUAGE:CUDA>:${cupool_quick_nvcc}>")
  endif()
endif()
if(CUPOOL_WERROR)
  target_compile_options(cupool_options INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:-Werror>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Werror=all-warnings>")
endif()
if(CUPOOL_SANITIZE)
  set(flags -fsanitize=${CUPOOL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  if(CUPOOL_SANITIZE MATCHES address AND CMAKE_CXX_COMPILER_ID STREQUAL GNU)
    list(APPEND flags --param=asan-instrumentation-with-call-threshold=0)  # The same checks, quicker to compile.
  endif()
  target_compile_options(cupool_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${flags}>")
  target_link_options(cupool_options INTERFACE -fsanitize=${CUPOOL_SANITIZE})
endif()

# After the settings above, so that it gets them.
cupool_define_targets(${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src)
target_link_libraries(cupool_compiled PRIVATE cupool_options)
get_target_property(compiled_type cupool_compiled TYPE)
if(compiled_type STREQUAL SHARED_LIBRARY)
  target_link_libraries(cupool_static PRIVATE cupool_options)
endif()

# cupool_add_executable(<name> SOURCES <file>... [LIBRARIES <target>...] [CUPOOL <target>]): a program in <build>/bin.
# CUPOOL is the build of cupool that it links, by default the static one.
function(cupool_add_executable name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" CUPOOL "SOURCES;LIBRARIES")
  if(NOT arg_CUPOOL)
    set(arg_CUPOOL cupool::cupool)
  endif()
  add_executable(${name} ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} ${arg_CUPOOL} cupool_options)
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
endfunction()

# cupool_batch(<target>...): with CUPOOL_BATCH, each is one translation unit, and so parses its headers once.
function(cupool_batch)
  if(CUPOOL_BATCH)
    set_target_properties(${ARGN} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  endif()
endfunction()
