cupool_add_benchmark(benchmark_thrust SOURCES thrust.cu)
