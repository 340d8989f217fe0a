cupool_add_executable(planted_bugs SOURCES bugs.cu)
