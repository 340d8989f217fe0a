// A resource of any kind, for tests that run on all of them. Its calls are compiled once, in subject.cpp.
#pragma once

#include <cupool/cupool.hpp>
#include <src/pool/access.hpp>
#include <string>

namespace cupool::test {

inline constexpr std::size_t KiB = 1024;
inline constexpr std::size_t MiB = 1024 * KiB;

using kind = detail::memory_kind;

struct variant {
  kind memory;
  bool cache;
  cupool::backing backing = cupool::backing::automatic;

  [[nodiscard]] std::string name() const;
};

inline constexpr variant on_pages{kind::device, true, backing::pages};
inline constexpr variant on_plain{kind::device, true, backing::plain};

class subject {
 public:
  explicit subject(variant which, memory_pool_properties properties = {});
  explicit subject(const detail::sliced_resource& resource) : resource_{resource} {}

  static subject over(cudaMemPool_t native);

  /// A null stream means the synchronous call.
  [[nodiscard]] void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment = 256) const;
  [[nodiscard]] void* try_allocate(CUstream stream, std::size_t bytes) const;
  void free(CUstream stream, void* pointer) const noexcept;
  /// What a buffer tries before it copies.
  bool resize(CUstream stream, void*& pointer, std::size_t old_bytes, std::size_t bytes) const;
  void record_stream(const void* pointer, CUstream stream) const;
  void record_use(const void* pointer, CUstream stream) const;
  void trim(std::size_t keep = 0) const;
  [[nodiscard]] pool_statistics statistics() const;

  /// Allocates and frees until the stream's heap no longer fences its frees.
  void earn_allowance(CUstream stream) const;
  /// Frees blocks of `owner` on `user` until those frees share their fences.
  void earn_batches(CUstream owner, CUstream user) const;
  /// Trims, and says whether the pool then holds nothing.
  [[nodiscard]] bool drains() const;
  /// Empty if the snapshot is well formed and agrees with the statistics.
  [[nodiscard]] std::string inconsistency() const;

  /// False under compute-sanitizer, whatever the variant.
  [[nodiscard]] bool caches() const { return access().settings().caching; }
  [[nodiscard]] bool has_pages() const { return pool().backing() == backing::pages; }
  [[nodiscard]] bool has_driver_pool() const { return pool().backing() == backing::driver_pool; }
  [[nodiscard]] bool is_plain() const { return pool().backing() == backing::plain; }
  [[nodiscard]] const memory_pool_base& pool() const { return resource_.pool(); }
  [[nodiscard]] detail::pool_access access() const { return detail::pool_access{pool()}; }
  [[nodiscard]] const detail::sliced_resource& resource() const { return resource_; }

 private:
  detail::sliced_resource resource_;
};

/// A scope, and a subject that allocates in it.
struct scoped_subject : subject {
  using scope_type = scoped_resource<detail::sliced_resource>;

  scoped_subject(const subject& upstream, std::string_view name, std::size_t limit = SIZE_MAX)
      : scoped_subject{scope_type{upstream.resource(), name, limit}} {}
  explicit scoped_subject(const scope_type& made) : subject{made}, scope{made} {}

  scope_type scope;
};

inline memory_pool_properties capped_at(std::size_t bytes) {
  memory_pool_properties properties;
  properties.max_pool_size = bytes;
  return properties;
}

inline bool overlap(const void* a, const void* b, std::size_t bytes) {
  const auto x = reinterpret_cast<std::uintptr_t>(a);
  const auto y = reinterpret_cast<std::uintptr_t>(b);
  return x < y + bytes && y < x + bytes;
}

/// Whether every pool that has lost its last handle has been destroyed.
bool no_pool_is_ending();

/// Waits for them. Otherwise the next test's trim would.
void finish_ending_pools();

/// A driver pool on device 0 that cupool knows nothing of.
CUmemoryPool create_driver_pool();

/// Defined in a file that is built for per-thread default streams.
device_memory_resource resource_from_per_thread_file(const device_memory_pool& pool);

}  // namespace cupool::test
