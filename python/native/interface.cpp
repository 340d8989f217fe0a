// The C interface, which is private to the Python package: first what _native.py calls, then the hooks of
// the PyTorch plug-in.
#include <cupool/trace.hpp>
#include <string>
#include <system_error>

#include "torch/torch_engine.hpp"
#include "torch_error.hpp"

#define CUPOOL_EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using cupool::python::framework_pool;
using cupool::python::graph_group;
using cupool::python::memory_kind;

// These are never destroyed: the frameworks free until the process ends.
cupool::python::pool_table& pools() {
  static auto* const table = new cupool::python::pool_table;
  return *table;
}

cupool::python::engine& torch_engine() {
  static auto* const engine = new cupool::python::torch_engine{pools()};
  return *engine;
}

memory_kind kind_of(bool pinned) noexcept { return pinned ? memory_kind::pinned : memory_kind::device; }

/// A negative `device` is the current one.
framework_pool* find_pool(memory_kind kind, int device) {
  return pools().find(kind,
                      device >= 0 ? device : cupool::python::pool_access::device_in_use().value_or(device));
}

/// Zero is success, and a positive value an errno.
enum status : int { success = 0, failed = -1, invalid_argument = -2, out_of_memory = -3 };

struct failure {
  int status = success;
  std::string message;
};

thread_local failure last_failure;

/// No exception may pass through ctypes.
template <class Action>
int guarded(Action action) noexcept {
  try {
    action();
    return success;
  } catch (const std::bad_alloc& error) {
    last_failure = {out_of_memory, error.what()};
  } catch (const std::invalid_argument& error) {
    last_failure = {invalid_argument, error.what()};
  } catch (const std::system_error& error) {
    last_failure = {error.code().value() > 0 ? error.code().value() : failed, error.what()};
  } catch (const std::exception& error) {
    last_failure = {failed, error.what()};
  }
  return last_failure.status;
}

}  // namespace

/// Describes this thread's last failed call.
CUPOOL_EXPORT int cupool_last_status() noexcept { return last_failure.status; }
CUPOOL_EXPORT const char* cupool_last_message() noexcept { return last_failure.message.c_str(); }

CUPOOL_EXPORT int cupool_set_max_pool_size(std::size_t bytes) noexcept {
  return guarded([&] { pools().set_max_pool_size(bytes); });
}

// These two give null for zero bytes, and on failure.
CUPOOL_EXPORT void* cupool_allocate(std::size_t bytes, int device, CUstream stream) noexcept {
  void* pointer = nullptr;
  guarded([&] { pointer = pools().get(memory_kind::device, device).allocate(stream, bytes); });
  return pointer;
}

CUPOOL_EXPORT void* cupool_allocate_pinned(std::size_t bytes, int device) noexcept {
  void* pointer = nullptr;
  guarded([&] { pointer = pools().get(memory_kind::pinned, device).allocate_sync(bytes); });
  return pointer;
}

/// Also PyTorch's free hook.
CUPOOL_EXPORT void cupool_free(void* pointer, std::size_t bytes, int device, CUstream stream) noexcept {
  if (framework_pool* pool = pools().find(memory_kind::device, device))
    pool->deallocate(stream, pointer, bytes);
}

CUPOOL_EXPORT void cupool_free_pinned(void* pointer, std::size_t bytes, int device,
                                      CUstream stream) noexcept {
  if (framework_pool* pool = pools().find(memory_kind::pinned, device))
    pool->deallocate(stream, pointer, bytes);
}

/// Fills in six values, in the order of `cupool.Statistics`.
CUPOOL_EXPORT int cupool_statistics(int device, bool pinned, std::uint64_t* values) noexcept {
  return guarded([&] {
    framework_pool* const pool = find_pool(kind_of(pinned), device);
    const cupool::pool_statistics now = pool != nullptr ? pool->statistics() : cupool::pool_statistics{};
    for (const std::uint64_t value : {now.live_bytes, now.cached_bytes, now.reserved_bytes,
                                      now.peak_reserved_bytes, now.allocations, now.driver_calls}) {
      *values++ = value;
    }
  });
}

/// Gives null if the device has no pool yet.
CUPOOL_EXPORT int cupool_backing(int device, const char** name) noexcept {
  return guarded([&] {
    const framework_pool* const pool = find_pool(memory_kind::device, device);
    *name = pool != nullptr ? cupool::detail::name_of(pool->pool().backing()) : nullptr;
  });
}

CUPOOL_EXPORT std::size_t cupool_peak_live_bytes(int device) noexcept {
  framework_pool* const pool = pools().find(memory_kind::device, device);
  return pool != nullptr && cupool::detail::driver_usable() ? pool->books().read_totals().live.peak : 0;
}

CUPOOL_EXPORT int cupool_reset_peaks(int device) noexcept {
  return guarded([&] {
    if (framework_pool* pool = pools().find(memory_kind::device, device))
      cupool::python::cache_books{*pool}.reset_peaks();
  });
}

CUPOOL_EXPORT int cupool_trim(std::size_t keep_bytes) noexcept {
  return guarded([&] {
    for (const memory_kind kind : {memory_kind::device, memory_kind::pinned}) {
      pools().for_each(kind, [&](framework_pool& pool) { pool.trim_to(keep_bytes); });
    }
  });
}

CUPOOL_EXPORT int cupool_start_trace(const char* path) noexcept {
  return guarded([&] { cupool::start_trace(path); });
}

CUPOOL_EXPORT int cupool_stop_trace(void (*take_file)(const char* path)) noexcept {
  return guarded([&] {
    for (const std::string& path : cupool::stop_trace()) take_file(path.c_str());
  });
}

CUPOOL_EXPORT cupool::python::engine* cupool_torch_engine() { return &torch_engine(); }

/// For a receiver of tensors that does not run the backend. Gives the mapping's address, and its owner.
CUPOOL_EXPORT int cupool_open_shared(const char* handle, std::size_t length, int device, void** address,
                                     std::shared_ptr<void>** owner) noexcept {
  return guarded([&] {
    std::shared_ptr<void> mapping = torch_engine().open_shared({handle, handle + length}, device);
    *address = mapping.get();
    *owner = std::make_unique<std::shared_ptr<void>>(std::move(mapping)).release();
  });
}

CUPOOL_EXPORT void cupool_close_shared(std::shared_ptr<void>* owner) noexcept { delete owner; }

// PyTorch calls the rest from C++, and turns what they throw into Python's exceptions.

/// PyTorch does not check for null, so failure must throw.
CUPOOL_EXPORT void* cupool_torch_allocate(std::size_t bytes, int device, CUstream stream) {
  if (bytes == 0) return nullptr;
  try {
    return pools().get(memory_kind::device, device).allocate(stream, bytes);
  } catch (const cupool::out_of_memory& error) {
    // Libraries that search for a batch size look for the first sentence.
    cupool::python::throw_torch_out_of_memory("CUDA out of memory. On device " + std::to_string(device) +
                                              ", " + error.what());
  }
}

/// Ignores a tensor over someone else's memory, as PyTorch's own allocator does.
CUPOOL_EXPORT void cupool_torch_record_stream(void* pointer, CUstream stream) {
  if (!cupool::detail::driver_usable()) return;
  pools().for_each(memory_kind::device, [&](const framework_pool& owner) {
    if (!owner.pool().spans(pointer)) return;
    if (!cupool::detail::is_default_stream(stream)) return owner.record_stream(pointer, stream, owner);
    // The hook does not say whose default stream this is.
    pools().for_each(memory_kind::device,
                     [&](const framework_pool& user) { owner.record_stream(pointer, stream, user); });
  });
}

/// Does nothing during a capture, which a trim could invalidate.
CUPOOL_EXPORT void cupool_torch_empty_cache() {
  if (!cupool::detail::driver_usable()) return;
  bool capturing = false;
  pools().for_each(memory_kind::device,
                   [&](framework_pool& pool) { capturing |= pool.graphs().capturing(); });
  if (!capturing) pools().for_each(memory_kind::device, [](framework_pool& pool) { pool.trim_to(0); });
}

/// Without a hook, PyTorch would ignore the limit in silence.
CUPOOL_EXPORT void cupool_torch_set_memory_fraction(double fraction, int /*device*/) {
  if (fraction >= 1) return;
  throw std::runtime_error{
      "cupool: set_per_process_memory_fraction is not supported: pass max_pool_size to cupool.torch.install"};
}

/// PyTorch also passes a stream filter, which stays the caller's to destroy.
CUPOOL_EXPORT void cupool_torch_begin_capture(int device, graph_group group, const void* /*filter*/) {
  pools().get(memory_kind::device, device).graphs().begin_capture(group);
}

CUPOOL_EXPORT void cupool_torch_capture_failed(int device) noexcept {
  if (framework_pool* pool = pools().find(memory_kind::device, device)) pool->graphs().end_failed_capture();
}

CUPOOL_EXPORT void cupool_torch_end_capture(int device, graph_group /*group*/) noexcept {
  if (framework_pool* pool = pools().find(memory_kind::device, device)) pool->graphs().end_capture();
}

CUPOOL_EXPORT void cupool_torch_graph_destroyed(int device, graph_group group) noexcept {
  framework_pool* const pool = pools().find(memory_kind::device, device);
  if (pool != nullptr && cupool::detail::driver_usable()) pool->graphs().graph_destroyed(group);
}
