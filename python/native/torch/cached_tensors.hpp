// The tensors that lie in a pool's cache, and so in no private pool.
#pragma once

#include "recorded_streams.hpp"

namespace cupool::python {

/// Thread-safe.
class cached_tensors {
 public:
  cached_tensors(framework_pool& pool, primary_contexts& contexts)
      : owner_{pool},
        pool_{pool.pool()},
        usual_{find_usual_stream(contexts.of(pool.device()))},
        recorded_{pool, contexts} {}

  receipt allocate(const request& wanted, overflow to_host) {
    if (recorded_.has_pending()) recorded_.settle(/*all=*/!is_small(wanted.bytes));
    block_entry entry = entry_for(wanted, wanted.stream.handle);
    std::optional<pool_access::stream_on_device> on;
    if (!is_usual_stream(entry.stream)) on.emplace(pool_, entry.stream);
    entry.stream_lasts = wanted.stream.lasts;
    entry.stream_id = on ? loose_blocks::id_of(on->get()) : usual_.id;
    void* const pointer = owner_.loose().allocate(entry, owner_.padded(wanted.bytes), to_host, as_it_is{});
    return owner_.enter(pointer, entry, wanted.site);
  }

  /// A block that the CPU and any stream can use at once. To the books, every stream is another than its own.
  receipt allocate_sync(const request& wanted) {
    if (recorded_.has_pending()) recorded_.settle(/*all=*/false);
    const std::size_t size = owner_.padded(wanted.bytes);
    void* pointer = pool_.allocate(nullptr, size);
    // Asking for the alignment at once would pad a new allocation, which has it anyway.
    if (size >= host_page && address_of(pointer) % host_page != 0) {
      pool_.deallocate(nullptr, pointer, size);
      pointer = pool_.allocate(nullptr, size, host_page);
    }
    return owner_.enter(pointer, entry_for(wanted, no_stream()), wanted.site);
  }

  /// Follows the inventory's `begin_free`.
  void free(void* pointer, const block_entry& entry) {
    pool_.note_free(pointer);
    if (entry.has_other_streams) {
      recorded_.free(pointer, entry);
      owner_.books().settle(pool_, /*now=*/false);
    } else if (entry.stream == no_stream()) {
      pool_.deallocate(nullptr, pointer, entry.size);
    } else {
      owner_.loose().free(pointer, entry, as_it_is{});
    }
  }

  void record_stream(const inventory::found_block& block, torch_stream stream) {
    recorded_.add(block, stream);
  }

  /// Ends the frees that other streams have finished with.
  void settle() {
    if (recorded_.has_pending()) recorded_.settle(/*all=*/true);
  }

  /// Says whether it gave the cache anything. It may wait for the device.
  bool reclaim() {
    bool any = recorded_.settle(/*all=*/true);
    if (recorded_.has_pending()) {
      owner_.wait_for_device();
      any = recorded_.settle(/*all=*/true) || any;
    }
    return owner_.loose().reclaim() || any;
  }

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
  static usual_stream find_usual_stream(CUcontext context) {
    const detail::context_scope scope{context};
    const detail::stream_identity legacy = detail::identify(CU_STREAM_LEGACY);
    return {legacy.eager() ? context : nullptr, legacy.id};
  }

  [[nodiscard]] bool is_usual_stream(CUstream stream) const noexcept {
    return stream == nullptr && usual_.context != nullptr && detail::is_current_context(usual_.context);
  }

  /// No stream has this handle.
  static CUstream no_stream() noexcept { return reinterpret_cast<CUstream>(~std::uintptr_t{0}); }

  static block_entry entry_for(const request& wanted, CUstream stream) noexcept {
    block_entry entry{0, wanted.bytes, stream};
    entry.is_tensor = true;
    return entry;
  }

  framework_pool& owner_;
  const pool_access& pool_;
  const usual_stream usual_;
  recorded_streams recorded_;
};

}  // namespace cupool::python
