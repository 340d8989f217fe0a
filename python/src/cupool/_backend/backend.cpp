// cupool's backend for PyTorch. _torch_build.py compiles it for the PyTorch that is installed, since that
// interface changes with each minor release.
#include "device_allocator.hpp"
#include "host_allocator.hpp"

#define CUPOOL_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

/// PyTorch keeps a tensor that was sent to another process until one of these finds it unused.
bool collect_sent_tensors() {
  bool any = false;
  for (const std::string& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys())
    any = c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute() || any;
  return any;
}

}  // namespace

/// Says what the file was built for. It is read before the file is loaded.
CUPOOL_EXPORT const char cupool_backend_key[] = CUPOOL_BACKEND_KEY;

/// What PyTorch's setter was last given. Before 2.12, Python cannot ask.
CUPOOL_EXPORT const char* cupool_backend_settings() {
  thread_local std::string latest;
  latest = c10::CachingAllocator::AcceleratorAllocatorConfig::last_allocator_settings();
  return latest.c_str();
}

/// PyTorch reads its settings at their first use, and asserts then that `backend` names the allocator. So
/// this comes before the two other functions, which then cannot throw. Null, or what is wrong with the
/// settings.
CUPOOL_EXPORT const char* cupool_backend_read_settings() try {
  cupool::python::theirs::CUDAAllocatorConfig::instance();
  cupool_backend_settings();
  return nullptr;
} catch (const std::exception& error) {
  thread_local std::string cause;
  cause = error.what();
  return cause.c_str();
}

/// False if PyTorch has started CUDA.
CUPOOL_EXPORT bool cupool_backend_install(cupool::python::engine* memory) {
  using namespace cupool::python;
  theirs::CUDAAllocator& stock = *theirs::get();
  if (stock.initialized()) return false;
  memory->start({&collect_sent_tensors, &current_stream, std::make_shared<runtime_source>()});
  if (runtime_source::is_interposed()) memory->fix_graph_memory();
  auto* const shared = new backend{*memory};
  auto* const on_devices = new device_allocator{*shared, stock};
  constexpr std::uint8_t above_stock = 1;
  theirs::allocator = on_devices;
  c10::SetAllocator(c10::kCUDA, on_devices, above_stock);
  at::setHostAllocator(c10::kCUDA, new host_allocator{*shared, *at::getHostAllocator(c10::kCUDA)},
                       above_stock);
  return true;
}
