cmake_minimum_required(VERSION 3.25)
project(cupool_python LANGUAGES CXX)

# A source distribution carries a copy of the C++ library. In a checkout, it is the parent folder.
set(library ${PROJECT_SOURCE_DIR}/library)
if(NOT EXISTS ${library})
  set(library ${PROJECT_SOURCE_DIR}/..)
endif()
add_subdirectory(${library} library EXCLUDE_FROM_ALL)
if(CUPOOL_BUILD_TOOLS)
  set_target_properties(cupool-replay PROPERTIES EXCLUDE_FROM_ALL OFF)
  install(TARGETS cupool-replay RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
endif()

get_directory_property(library_version DIRECTORY ${library} DEFINITION PROJECT_VERSION)
if(SKBUILD AND NOT SKBUILD_PROJECT_VERSION VERSION_EQUAL library_version)
  message(FATAL_ERROR "pyproject.toml says ${SKBUILD_PROJECT_VERSION}, but the library is ${library_version}")
endif()

find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind 3.1 CONFIG REQUIRED)

# Before Python 3.12, nanobind is on the stable ABI only if its own code comes from the package nanobind-backend.
if(SKBUILD_SABI_VERSION)
  set(stable_abi BACKEND_MODULE nanobind_backend)
endif()
# In a domain of its own, its settings and error translators do not reach other nanobind modules.
nanobind_add_module(_native NOMINSIZE PROTECT_STACK NB_SUPPRESS_WARNINGS NB_DOMAIN cupool ${stable_abi}
                    native/bindings/module.cpp)
target_link_libraries(_native PRIVATE cupool::cupool)
target_include_directories(_native PRIVATE ${library} src/cupool/_backend)
target_compile_options(_native PRIVATE -Wall -Wextra)
# Without a CUDA runtime of its own, one build works beside frameworks for any CUDA version.
set_target_properties(_native PROPERTIES CUDA_RUNTIME_LIBRARY None VISIBILITY_INLINES_HIDDEN ON)
install(TARGETS _native LIBRARY DESTINATION cupool)
install(FILES src/cupool.pth DESTINATION .)
