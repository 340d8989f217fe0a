cupool_add_benchmark(bench_recorder SOURCES recorder.cpp)
