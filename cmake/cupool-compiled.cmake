# Defines cupool::compiled. This file is installed too: the library is built in the project that links it, and so has
# that project's compiler, standard library settings and toolkit.

# cupool_add_library(<name> STATIC|SHARED <folder with cupool/cupool.hpp>): built only if something links it.
function(cupool_add_library name type headers)
  set(sources ${headers}/cupool/compiled/pools.cpp ${headers}/cupool/compiled/sharing.cpp)
  if(NOT CMAKE_CXX_COMPILER_LOADED)
    set_source_files_properties(${sources} PROPERTIES LANGUAGE CUDA)
  endif()
  add_library(${name} ${type} EXCLUDE_FROM_ALL ${sources})
  target_link_libraries(${name} PUBLIC cupool::cupool)
  target_compile_definitions(${name} PUBLIC CUPOOL_COMPILED)
  set_target_properties(${name} PROPERTIES DEFINE_SYMBOL CUPOOL_DETAIL_BUILDING_SHARED POSITION_INDEPENDENT_CODE ON
                        CXX_VISIBILITY_PRESET hidden CUDA_VISIBILITY_PRESET hidden CUDA_RUNTIME_LIBRARY None)
endfunction()

function(cupool_define_compiled headers)
  if(TARGET cupool::compiled OR NOT (CMAKE_CXX_COMPILER_LOADED OR CMAKE_CUDA_COMPILER_LOADED))
    return()
  endif()
  if(CUPOOL_SHARED OR (BUILD_SHARED_LIBS AND NOT DEFINED CUPOOL_SHARED))
    cupool_add_library(cupool_compiled SHARED ${headers})
  else()
    cupool_add_library(cupool_compiled STATIC ${headers})
  endif()
  # The loader keeps only the first library of a name, and another project's may have another layout.
  string(MAKE_C_IDENTIFIER "${CMAKE_PROJECT_NAME}" project)
  set_target_properties(cupool_compiled PROPERTIES OUTPUT_NAME cupool-${project}
                        SOVERSION ${cupool_VERSION_MAJOR}.${cupool_VERSION_MINOR})
  # Imported and no alias, so that a project can export its own targets that link it.
  add_library(cupool::compiled INTERFACE IMPORTED GLOBAL)
  target_link_libraries(cupool::compiled INTERFACE cupool_compiled)
endfunction()
