cmake_minimum_required(VERSION 3.25)
project(cupool_python LANGUAGES CXX)

# A source distribution carries a copy of the C++ library. In a checkout, it is the parent folder.
set(library ${PROJECT_SOURCE_DIR}/library)
if(NOT EXISTS ${library})
  set(library ${PROJECT_SOURCE_DIR}/..)
endif()
add_subdirectory(${library} library)

get_directory_property(library_version DIRECTORY ${library} DEFINITION PROJECT_VERSION)
if(SKBUILD AND NOT SKBUILD_PROJECT_VERSION VERSION_EQUAL library_version)
  message(FATAL_ERROR "pyproject.toml says ${SKBUILD_PROJECT_VERSION}, but the headers are ${library_version}")
endif()

add_library(cupool_python MODULE native/interface.cpp)
target_link_libraries(cupool_python PRIVATE cupool::cupool)
target_include_directories(cupool_python PRIVATE src/cupool/_backend)
target_compile_options(cupool_python PRIVATE -Wall -Wextra)
# Without a CUDA runtime of its own, one build works beside frameworks for any CUDA version.
set_target_properties(cupool_python PROPERTIES
  CUDA_RUNTIME_LIBRARY None CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS cupool_python LIBRARY DESTINATION cupool)
