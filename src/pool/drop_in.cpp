// The runtime's rules for allocating and freeing, on the default pools.

#include <cstdio>
#include <cupool/runtime.hpp>

#include "../base/observer.hpp"
#include "../driver/free_wait.hpp"
#include "default_table.hpp"
#include "registry.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// In a handler.
inline cudaError_t code_of_current_exception() noexcept try { throw; } catch (const cuda_error& error) {
  return error.code();
} catch (const std::bad_alloc&) {
  return cudaErrorMemoryAllocation;
} catch (const std::invalid_argument& error) {
  std::fprintf(stderr, "%s\n", error.what());  // No code could name a bad environment variable.
  return cudaErrorInvalidValue;
} catch (...) {
  return cudaErrorUnknown;
}

/// With no stream, the current one.
inline int device_of(CUstream stream) {
  const int current = default_device();
  if (is_default_stream(stream) || device_count() == 1) return current;
  const context_guard guard{regular_context_of(stream).handle};
  return current_device();
}

/// Waits for the current context, and for each device that can reach the pool.
inline void wait_for_users_of(const pool_state& pool) {
  std::vector<CUcontext> contexts = active_primary_contexts(
      [&](int device) { return device == pool.settings.device || pool.is_accessible_from(device); });
  CUcontext current = current_context().handle;
  if (current != nullptr && std::count(contexts.begin(), contexts.end(), current) == 0)
    contexts.push_back(current);
  for (CUcontext context : contexts) wait_as_a_free_does(context);
}

/// Spares most frees on a stream the search of all pools.
inline bool hits_default_pool(void* pointer, CUstream stream) {
  if (process().mode != 0 || !driver_started()) return false;
  const memory_pool_base* const kept = defaults().find_kept({memory_kind::device, current_device()});
  if (kept == nullptr) return false;
  pool_state& pool = state_of(*kept);
  return !pool.is_lost() && pool.hits.try_deallocate_if_eager(stream, pointer);
}

std::optional<cudaError_t> drop_in_allocate(void** result, std::size_t bytes, memory_kind kind,
                                            CUstream stream) noexcept try {
  if (result == nullptr) return cudaErrorInvalidValue;
  load_driver();
  // Only a memory node is allocated anew by each launch, and so can be freed once for each.
  if (stream != nullptr && is_capturing(stream) == true) return std::nullopt;
  // The block has no handle of its own, so its pool must last.
  pool_state& pool = state_of(lasting_default_pool(kind, device_of(stream)));
  *result = stream == nullptr && pool.is_own_default ? pool.allocate_dedicated(bytes)
                                                     : pool.allocate(stream, bytes, default_alignment);
  return cudaSuccess;
} catch (...) {
  const cudaError_t code = code_of_current_exception();
  return code != cudaErrorNotSupported ? std::optional{code} : std::nullopt;
}

std::optional<cudaError_t> drop_in_free(void* pointer, CUstream stream) noexcept try {
  if (!driver_usable()) return note_late_free(pointer), cudaSuccess;
  if (pointer == nullptr) return std::nullopt;
  if (stream != nullptr && hits_default_pool(pointer, stream)) return cudaSuccess;
  const pool_ref pool = find_pool_around(pointer);
  if (!pool) return is_abandoned(pointer) ? std::optional{cudaErrorInvalidValue} : std::nullopt;
  pool_state& state = state_of(pool);
  if (state.has_dedicated_around(pointer))
    return state.free_dedicated(pointer, stream) ? cudaSuccess : cudaErrorInvalidValue;
  // To the runtime, the start of a cached segment would look like a valid pointer.
  if (!state.has_block_at(pointer)) return cudaErrorInvalidValue;
  if (stream == nullptr) wait_for_users_of(state);
  state.deallocate(stream, pointer, 0);
  return cudaSuccess;
} catch (...) {
  return code_of_current_exception();
}

}  // namespace detail
CUPOOL_END_NAMESPACE
