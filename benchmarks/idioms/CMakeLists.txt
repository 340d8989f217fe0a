cupool_add_benchmark(benchmark_idioms SOURCES idioms.cu growth.cpp near_limit.cu sleep.cpp)
