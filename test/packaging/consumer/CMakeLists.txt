cmake_minimum_required(VERSION 3.25)
set(LANGUAGE CXX CACHE STRING "The only language of the project: CXX or CUDA")
project(consumer LANGUAGES ${LANGUAGE})
enable_testing()

# Lower than cupool needs: its target must raise the standard.
set(CMAKE_${LANGUAGE}_STANDARD 14)

if(SOURCE_FOLDER)
  add_subdirectory(${SOURCE_FOLDER} cupool)
elseif(SOURCE_URL)
  include(FetchContent)
  FetchContent_Declare(cupool GIT_REPOSITORY ${SOURCE_URL} GIT_TAG main)
  FetchContent_MakeAvailable(cupool)
else()
  find_package(cupool ${WANTED_VERSION} REQUIRED)
  find_package(cupool REQUIRED)  # As a dependency of the project might.
endif()

set_source_files_properties(main.cpp PROPERTIES LANGUAGE ${LANGUAGE})
add_executable(consumer main.cpp)
target_link_libraries(consumer PRIVATE cupool::cupool)

set_source_files_properties(compiled.cpp PROPERTIES LANGUAGE ${LANGUAGE})
add_executable(compiled_consumer compiled.cpp)
target_link_libraries(compiled_consumer PRIVATE cupool::compiled)

# A project must be able to export a target of its own that links them.
add_library(exported INTERFACE)
target_link_libraries(exported INTERFACE cupool::cupool cupool::compiled)
install(TARGETS exported EXPORT consumer-targets)
install(EXPORT consumer-targets DESTINATION share)
