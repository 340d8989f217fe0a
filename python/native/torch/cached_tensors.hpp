// The tensors that lie in a pool's cache, and so in no private pool.
#pragma once

#include "delayed_frees.hpp"

namespace cupool::python {

/// Thread-safe.
class cached_tensors {
 public:
  cached_tensors(framework_pool& pool, primary_contexts& contexts)
      : owner_{pool},
        pool_{pool.pool()},
        contexts_{contexts},
        usual_{find_usual_stream()},
        delayed_{pool, contexts} {}

  receipt allocate(const request& wanted) {
    block_entry entry{0, wanted.bytes, wanted.stream.handle};
    if (is_usual_stream(entry.stream) && !delayed_.any()) {
      if (void* const hit = pool_.try_allocate_on_legacy(usual_.id, owner_.padded(wanted.bytes)))
        return owner_.enter(hit, entry, wanted.site);
    }
    const pool_access::stream_on_device on{pool_, wanted.stream.handle};
    if (!wanted.stream.lasts) entry.stream_key = delayed_frees::key_of(on.get());
    if (delayed_.any()) {
      delayed_.complete_on(entry, on.get());
      if (!is_small(wanted.bytes)) delayed_.complete_finished();
    }
    return owner_.enter(pool_.allocate(on.get(), owner_.padded(wanted.bytes)), entry, wanted.site);
  }

  /// A block that the CPU and any stream can use at once. To the books, every stream is another than its own.
  receipt allocate_sync(const request& wanted) {
    const std::size_t size = owner_.padded(wanted.bytes);
    void* pointer = pool_.allocate(nullptr, size);
    // Asking for the alignment at once would pad a new allocation, which has it anyway.
    if (size >= host_page && address_of(pointer) % host_page != 0) {
      pool_.deallocate(nullptr, pointer, size);
      pointer = pool_.allocate(nullptr, size, host_page);
    }
    return owner_.enter(pointer, {0, wanted.bytes, no_stream()}, wanted.site);
  }

  /// Follows the inventory's `begin_free`. `current` is the calling thread's stream on the block's device.
  void free(void* pointer, const block_entry& entry, std::optional<torch_stream> current = {}) {
    if (entry.has_other_streams && is_kept_for_good(pointer)) return;
    const bool elsewhere = current && current->handle != entry.stream;
    if (!elsewhere || !current->lasts || stream_scope{contexts_, *current}.may_capture()) current.reset();
    // The cache touches recorded streams at the free, so that cannot be delayed.
    if (entry.stream_key != 0 || (elsewhere && !entry.has_other_streams))
      return delayed_.add(pointer, entry, current);
    if (current) pool_.record_stream(pointer, stream_scope{contexts_, *current}.get());
    if (entry.stream == no_stream()) {
      pool_.deallocate(nullptr, pointer, entry.size);
    } else if (!is_usual_stream(entry.stream) || !pool_.try_deallocate_on_legacy(usual_.id, pointer)) {
      pool_.deallocate(pool_access::stream_on_device{pool_, entry.stream}.get(), pointer, entry.size);
    }
    if (entry.has_other_streams) owner_.books().settle(pool_, /*now=*/false);
  }

  void record_stream(const inventory::found_block& block, torch_stream stream) {
    void* const pointer = pointer_to(block.address);
    const stream_scope on{contexts_, stream};
    const bool captures = on.may_capture();
    if (captures) tie_to_graph(pointer, on.get());
    if (captures && !stream.lasts) return;
    if (on.get() == CU_STREAM_PER_THREAD) return pool_.record_use(pointer, on.get());
    block.entry.stream_key == 0 ? pool_.record_stream(pointer, on.get())
                                : delayed_.record_stream(pointer, stream);
  }

  [[nodiscard]] bool keeps_too_much() const noexcept { return delayed_.keeps_too_much(); }
  /// Says whether it gave the cache anything. That takes a wait for the device.
  bool reclaim() { return delayed_.complete_all(); }

 private:
  /// Direct I/O needs buffers that start at one, as those of `cudaHostAlloc` do.
  static constexpr std::size_t host_page = 4096;

  /// The legacy stream of the device's primary context, which most tensors are on. It cannot be captured, and
  /// PyTorch does not survive a reset, which would change its id. So a hit need ask the driver for neither.
  struct usual_stream {
    CUcontext context;
    unsigned long long id;
  };

  /// While a blocking stream captures, the id cannot be asked. The context is then null.
  usual_stream find_usual_stream() {
    CUcontext context = contexts_.of(owner_.device());
    const detail::context_scope scope{context};
    const detail::stream_identity legacy = detail::identify(CU_STREAM_LEGACY);
    return {legacy.eager() ? context : nullptr, legacy.id};
  }

  [[nodiscard]] bool is_usual_stream(CUstream stream) const noexcept {
    return stream == nullptr && usual_.context != nullptr && detail::is_current_context(usual_.context);
  }

  /// No stream has this handle.
  static CUstream no_stream() noexcept { return reinterpret_cast<CUstream>(~std::uintptr_t{0}); }

  /// The body of a conditional node can refuse the tie. Nothing will then say when its graph is gone.
  void tie_to_graph(void* pointer, CUstream capturing) try {
    pool_.record_use(pointer, capturing);
  } catch (const cuda_error&) {
    const std::lock_guard lock{mutex_};
    kept_for_good_.insert(pointer);
  }

  bool is_kept_for_good(void* pointer) {
    const std::lock_guard lock{mutex_};
    return kept_for_good_.erase(pointer) != 0;
  }

  framework_pool& owner_;
  const pool_access& pool_;
  primary_contexts& contexts_;
  const usual_stream usual_;
  delayed_frees delayed_;
  std::mutex mutex_;
  std::set<void*> kept_for_good_;
};

}  // namespace cupool::python
