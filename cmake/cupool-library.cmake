# Defines cupool::cupool and cupool::compiled. This file is installed too: the library is built in the project that
# links it, and so has that project's compiler, standard library settings and toolkit.

# cupool_add_library(<name> STATIC|SHARED <folder with cupool.cpp>): built only if something links it.
function(cupool_add_library name type folder)
  set(sources ${folder}/parts/pools.cpp ${folder}/parts/sharing.cpp)
  if(NOT CMAKE_CXX_COMPILER_LOADED)
    set_source_files_properties(${sources} PROPERTIES LANGUAGE CUDA)
  endif()
  add_library(${name} ${type} EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(${name} PUBLIC cupool::headers)
  if(NOT TARGET cupool_options)  # Another project's warnings and checks are for its own code.
    target_compile_options(${name} PRIVATE -w)
    set_target_properties(${name} PROPERTIES CXX_CLANG_TIDY "")
  endif()
  set_target_properties(${name} PROPERTIES DEFINE_SYMBOL CUPOOL_DETAIL_BUILDING_SHARED POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY None)
endfunction()

# These targets are imported and no aliases, so that a project can export its own targets that link them.
function(cupool_define_targets headers sources)
  add_library(cupool::headers INTERFACE IMPORTED GLOBAL)
  target_include_directories(cupool::headers INTERFACE ${headers})
  target_compile_features(cupool::headers INTERFACE cxx_std_17 cuda_std_17)
  target_link_libraries(cupool::headers INTERFACE cupool::dependencies)
  if(PROJECT_NAME STREQUAL "cupool")  # A copy of the source comes before any installed one.
    set_target_properties(cupool::headers PROPERTIES SYSTEM OFF)
  endif()

  # cupool::cupool stays static, so that what links it has nothing more to ship.
  if(CUPOOL_SHARED OR (BUILD_SHARED_LIBS AND NOT DEFINED CUPOOL_SHARED))
    cupool_add_library(cupool_compiled SHARED ${sources})
    cupool_add_library(cupool_static STATIC ${sources})
  else()
    cupool_add_library(cupool_compiled STATIC ${sources})
    add_library(cupool_static ALIAS cupool_compiled)
  endif()
  # The loader keeps only the first library of a name, and another project's may have another layout.
  string(MAKE_C_IDENTIFIER "${CMAKE_PROJECT_NAME}" project)
  set_target_properties(cupool_compiled PROPERTIES OUTPUT_NAME cupool-${project}
                        SOVERSION ${cupool_VERSION_MAJOR}.${cupool_VERSION_MINOR})

  add_library(cupool::cupool INTERFACE IMPORTED GLOBAL)
  target_link_libraries(cupool::cupool INTERFACE cupool_static)
  add_library(cupool::compiled INTERFACE IMPORTED GLOBAL)
  target_link_libraries(cupool::compiled INTERFACE cupool_compiled)
endfunction()
