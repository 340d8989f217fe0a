// What all handles and resources of one pool share: the driver pool, its settings and its cache.
#pragma once

#include <cstdlib>
#include <cstring>
#include <cupool/detail/cache/allocate.hpp>
#include <cupool/detail/cache/borrow.hpp>
#include <cupool/detail/cache/deallocate.hpp>
#include <cupool/detail/cache/trim.hpp>
#include <cupool/detail/driver/native_pool.hpp>
#include <cupool/detail/pool_interface.hpp>
#include <string_view>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// compute-sanitizer cannot see into a segment, so the cache is off under it unless CUPOOL_CACHE=1.
inline bool environment_allows_cache() noexcept {
  const char* const setting = std::getenv("CUPOOL_CACHE");
  if (setting != nullptr && *setting != '\0') return std::string_view{setting} != "0";
  return !under_compute_sanitizer();
}

/// Not final: that would let the compiler turn a call through the interface into one to this library's code.
class pool_state : public pool_interface, public cache_state {
 public:
  /// Sharing a driver allocation of several gibibytes can crash the importer.
  static constexpr std::size_t largest_shared_segment = 2048 * mebibyte;

  const pool_kind kind;
  const std::uint64_t id = process().pools++;
  location place;
  memory_pool_properties properties;  ///< As created, but `cache` says whether it is really on.

  pool_state(pool_kind created, int device) : cache_state{device}, kind{created} {}
  pool_state(const pool_state&) = delete;
  pool_state& operator=(const pool_state&) = delete;

  ~pool_state() override {
    const relaxed_capture relaxed;
    const std::lock_guard lock{pool_lifecycle_mutex()};
    if (owns_native) driver().pool_destroy(native);
  }

  void create(location where, const memory_pool_properties& wanted) {
    const driver_scope scope{home};
    const native_pool made = create_native_pool(kind, where, home.device(), wanted);
    native = made.handle;
    owns_native = true;
    place = made.place;
    properties = wanted;
    properties.cache = wanted.cache && environment_allows_cache();

    growth_rules& rules = store.rules;
    if (wanted.max_pool_size != 0) rules.capacity = wanted.max_pool_size;
    if (wanted.allocation_handle_type != cudaMemHandleTypeNone)
      rules.largest_segment = largest_shared_segment;
    rules.cache_limit = properties.cache ? wanted.release_threshold : 0;
    rules.frugal = kind == pool_kind::pinned;

    write_attribute(native, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, wanted.release_threshold);
    // A wait that the driver slips in could deadlock kernels that wait for each other.
    write_attribute(native, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0);
    set_initial_access();
    // Later, making these could block behind another thread's backlog.
    const context_ref context = context_ref::of(home.context());
    home.service_stream();
    pool_lock{*this}.events_of(context);
    if (wanted.initial_pool_size != 0) warm(wanted.initial_pool_size);
  }

  void wrap(CUmemoryPool theirs) {
    // To compute-sanitizer, a stream is not ordered after the synchronises from before its creation.
    const relaxed_capture relaxed;
    if (under_compute_sanitizer()) home.service_stream();
    native = theirs;
    properties.cache = false;
    store.rules.cache_limit = 0;
  }

  CUPOOL_INLINE void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) override {
    const bool plain = bytes - 1 < largest_request && alignment - 1 < largest_request &&
                       (alignment & (alignment - 1)) == 0 && maker->mode.load(std::memory_order_relaxed) == 0;
    if (CUPOOL_UNLIKELY(!plain)) return allocate_with_care(stream, bytes, alignment);
    void* const found = allocate_cached(*this, stream, bytes, alignment);
    return CUPOOL_LIKELY(found != nullptr) ? found : allocate_on_miss(*this, stream, bytes, alignment);
  }

  CUPOOL_INLINE void deallocate(CUstream stream, void* pointer, std::size_t bytes) noexcept override {
    if (CUPOOL_UNLIKELY(pointer == nullptr)) return;
    if (CUPOOL_UNLIKELY(maker->mode.load(std::memory_order_relaxed) != 0)) {
      if (!driver_usable()) return;
      if (allocation_observer* observer = process().observer) observer->freed(id, pointer, bytes, stream);
    }
    detail::deallocate(*this, stream, pointer, bytes);
  }

  void record_stream(const void* pointer, CUstream stream) override {
    if (pointer != nullptr && driver_usable()) detail::record_stream(*this, pointer, stream);
  }

  void record_use(const void* pointer, CUstream stream) override {
    if (pointer != nullptr && driver_usable()) detail::record_use(*this, pointer, stream);
  }

  [[nodiscard]] CUmemoryPool handle() const noexcept override { return native; }
  [[nodiscard]] int device() const noexcept override { return home.device(); }
  [[nodiscard]] location where() const noexcept override { return place; }

  void trim_to(std::size_t bytes) override {
    require_driver_usable();
    trim(*this, bytes);
  }

  void statistics(pool_statistics* result, std::size_t size) override {
    if (!driver_usable()) return;
    try_collect(*this);
    const pool_statistics now = read_statistics(*this);
    std::memcpy(result, &now, std::min(size, sizeof now));
  }

  std::size_t attribute(CUmemPool_attribute which) override {
    require_driver_usable();
    const driver_scope scope{home};
    return read_attribute(native, which);
  }

  void set_attribute(CUmemPool_attribute which, std::size_t value) override {
    if ((which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH || which == CU_MEMPOOL_ATTR_USED_MEM_HIGH) &&
        value != 0) {
      refuse("set a high-water mark to " + std::to_string(value), "it can only be reset to 0");
    }
    require_driver_usable();
    const driver_scope scope{home};
    write_attribute(native, which, value);
    if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD && properties.cache) {
      pool_lock lock{*this};
      limit_cache(lock, value);
    }
  }

  void set_access_from(int device, bool granted) override {
    require_driver_usable();
    const driver_scope scope{home};
    const std::string action =
        (granted ? "enable" : "disable") + (" access from device " + std::to_string(device));
    require_device(device, action);
    if (kind == pool_kind::managed) {
      if (!granted) refuse(action, "managed memory is accessible from every device");
      return;
    }
    if (place == location::device(device)) {
      if (!granted) refuse(action, "the pool's memory is on that device");
      return;
    }
    if (granted && place.type == location::kind::device) {
      int possible = 0;
      driver().device_can_access_peer.checked(&possible, device, place.id);
      if (possible == 0) unsupported(action, "it has no peer access to device " + std::to_string(place.id));
    }
    if (granted && kind == pool_kind::pinned && owns_native) require_pinned_pools(device, place, action);
    set_access(native, device, granted);
  }

  bool is_accessible_from(int device) override {
    require_driver_usable();
    const driver_scope scope{home};
    require_device(device, "query access from device " + std::to_string(device));
    return kind == pool_kind::managed || has_access(native, device);
  }

  /// The other devices that were granted access to an owned device pool.
  std::vector<int> peers() {
    return owns_native && kind == pool_kind::device ? peers_of(native, place.id) : std::vector<int>{};
  }

 private:
  void set_initial_access() {
    // A new pool can inherit the peers of a destroyed one that had its address.
    for (const int peer : peers()) set_access(native, peer, false);
    if (kind != pool_kind::pinned) return;
    // Host pools start with no GPU access. Another GPU's refusal shows in `is_accessible_from`.
    set_access(native, home.device(), true);
    for (int device = device_count(); device-- > 0;) {
      if (device != home.device() && reaches_pinned_pools(device, place))
        try_set_access(native, device, true);
    }
  }

  /// Leaves the memory in the driver pool, where any stream's first segments find it.
  void warm(std::size_t bytes) {
    const profiler_range range{"grow"};
    CUstream stream = home.service_stream();
    CUdeviceptr base = 0;
    const CUresult result = driver().pool_allocate(&base, bytes, native, stream);
    if (result == CUDA_ERROR_OUT_OF_MEMORY) throw out_of_memory{bytes, 0, 0, 0};
    if (result != CUDA_SUCCESS) throw_cuda_error(result, driver().pool_allocate.symbol);
    driver().pool_free.checked(base, stream);
    driver().stream_synchronize.checked(stream);
    store.driver_calls += 2;
  }

  CUPOOL_NOINLINE void* allocate_with_care(CUstream stream, std::size_t bytes, std::size_t alignment) {
    if (alignment == 0 || (alignment & (alignment - 1)) != 0) {
      refuse("allocate with alignment " + std::to_string(alignment), "it must be a power of two");
    }
    if (bytes == 0) return nullptr;
    require_driver_usable();
    allocation_observer* const observer = process().observer;
    try {
      const bool sane = bytes <= largest_request && alignment <= largest_request;
      void* found = sane ? allocate_cached(*this, stream, bytes, alignment) : nullptr;
      if (found == nullptr) found = allocate_on_miss(*this, stream, bytes, alignment);
      if (observer != nullptr) observer->allocated(id, found, bytes, stream);
      return found;
    } catch (const out_of_memory&) {
      if (observer != nullptr) observer->failed(id, bytes, stream);
      throw;
    }
  }
};

// The hit is inlined wherever the pool's layout is the calling library's own.

CUPOOL_INLINE void* allocate_from(pool_state& pool, CUstream stream, std::size_t bytes,
                                  std::size_t alignment) {
  return CUPOOL_LIKELY(pool.has_known_layout())
             ? pool.pool_state::allocate(stream, bytes, alignment)
             : static_cast<pool_interface&>(pool).allocate(stream, bytes, alignment);
}

CUPOOL_INLINE void deallocate_to(pool_state& pool, CUstream stream, void* pointer,
                                 std::size_t bytes) noexcept {
  CUPOOL_LIKELY(pool.has_known_layout())
  ? pool.pool_state::deallocate(stream, pointer, bytes)
  : static_cast<pool_interface&>(pool).deallocate(stream, pointer, bytes);
}

/// For whatever needs more of a pool than its interface.
inline void require_known_layout(const pool_interface& pool) {
  if (pool.maker == &process()) return;
  refuse("use this pool here for more than allocating, freeing, trimming, statistics and settings",
         "it was made by a library with another release of cupool or another standard library ABI");
}

}  // namespace detail
CUPOOL_END_NAMESPACE
