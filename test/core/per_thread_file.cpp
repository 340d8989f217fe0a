// Built with CUDA_API_PER_THREAD_DEFAULT_STREAM.
#include <core/subject.hpp>

cupool::device_memory_resource cupool::test::resource_from_per_thread_file(const device_memory_pool& pool) {
  return device_memory_resource{pool};
}
