// The hooks of the PyTorch plug-in. PyTorch finds them by name, calls them from C++, and turns what they
// throw into Python's exceptions.
#pragma once

#include "../torch_error.hpp"
#include "framework_pools.hpp"

#define CUPOOL_HOOK extern "C" __attribute__((visibility("default"), used)) inline

namespace cupool::python {

/// PyTorch does not check for null, so failure must throw.
CUPOOL_HOOK void* cupool_torch_allocate(std::size_t bytes, int device, CUstream stream) {
  if (bytes == 0) return nullptr;
  try {
    return pools()
        .get(memory_kind::device, device)
        .allocate_loosely({stream, device, /*lasts=*/false}, bytes);
  } catch (const out_of_memory& error) {
    // Libraries that search for a batch size look for the first sentence.
    throw_torch_out_of_memory("CUDA out of memory. On device " + std::to_string(device) + ", " +
                              error.what());
  }
}

CUPOOL_HOOK void cupool_torch_free(void* pointer, std::size_t /*bytes*/, int device,
                                   CUstream /*stream*/) noexcept {
  if (framework_pool* pool = pools().find(memory_kind::device, device)) pool->deallocate_loosely(pointer);
}

/// Ignores a tensor over someone else's memory, as PyTorch's own allocator does.
CUPOOL_HOOK void cupool_torch_record_stream(void* pointer, CUstream stream) {
  if (!detail::driver_usable()) return;
  pools().for_each(memory_kind::device, [&](framework_pool& owner) {
    if (!owner.pool().spans(pointer)) return;
    owner.books().find_block(address_of(pointer), stream);
    if (!detail::is_default_stream(stream)) return owner.record_stream(pointer, stream, owner);
    // The hook does not say whose default stream this is.
    pools().for_each(memory_kind::device,
                     [&](const framework_pool& user) { owner.record_stream(pointer, stream, user); });
  });
}

/// Does nothing during a capture, which a trim could invalidate.
CUPOOL_HOOK void cupool_torch_empty_cache() {
  if (!detail::driver_usable()) return;
  bool capturing = false;
  pools().for_each(memory_kind::device,
                   [&](framework_pool& pool) { capturing |= pool.graphs().capturing(); });
  if (!capturing) pools().for_each(memory_kind::device, [](framework_pool& pool) { pool.trim_to(0); });
}

/// Without a hook, PyTorch would ignore the limit in silence.
CUPOOL_HOOK void cupool_torch_set_memory_fraction(double fraction, int /*device*/) {
  if (fraction >= 1) return;
  throw std::runtime_error{
      "cupool: set_per_process_memory_fraction is not supported: pass max_pool_size to cupool.torch.install"};
}

/// PyTorch also passes a stream filter, which stays the caller's to destroy.
CUPOOL_HOOK void cupool_torch_begin_capture(int device, graph_group group, const void* /*filter*/) {
  pools().get(memory_kind::device, device).graphs().begin_capture(group);
}

CUPOOL_HOOK void cupool_torch_end_capture(int device, graph_group /*group*/) noexcept {
  if (framework_pool* pool = pools().find(memory_kind::device, device)) pool->graphs().end_capture();
}

CUPOOL_HOOK void cupool_torch_graph_destroyed(int device, graph_group group) noexcept {
  framework_pool* const pool = pools().find(memory_kind::device, device);
  if (pool != nullptr && detail::driver_usable()) pool->graphs().graph_destroyed(group);
}

}  // namespace cupool::python
