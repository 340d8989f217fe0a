cupool_add_benchmark(benchmark_loads SOURCES main.cpp measure.cpp server.cpp churn.cpp relay.cpp kernels.cu
                     LIBRARIES programs_providers)
