cupool_add_benchmark(bench_ipc SOURCES stream.cpp kernels.cu)
