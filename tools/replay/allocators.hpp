// The two allocators that a trace is replayed through. A null stream means a synchronous call.
#pragma once

#include <map>
#include <src/driver/native_pool.hpp>
#include <src/pool/access.hpp>
#include <string>
#include <vector>

#include "trace_reader.hpp"

namespace cupool::replay {

/// A stream for each of the trace's. One thread replays, so a per-thread default stream is a created one.
class stream_set {
 public:
  explicit stream_set(const trace& trace) : trace_(trace), handles_(trace.streams.size()) {
    for (std::size_t i = 0; i < handles_.size(); ++i) {
      if (trace.streams[i].kind == stream_kind::legacy) {
        handles_[i] = CU_STREAM_LEGACY;
      } else if (trace.streams[i].kind != stream_kind::synchronous) {
        handles_[i] = created_.emplace_back(detail::make_stream()).get();
      }
    }
  }

  [[nodiscard]] CUstream of(const event& step) const { return handles_[step.stream]; }

  /// From each handle to its name in the trace.
  [[nodiscard]] std::map<CUstream, std::string> names() const {
    std::map<CUstream, std::string> result;
    for (std::size_t i = 0; i < handles_.size(); ++i) result[handles_[i]] = trace_.streams[i].name;
    return result;
  }

 private:
  const trace& trace_;
  std::vector<CUstream> handles_;
  std::vector<detail::unique_stream> created_;
};

/// Makes the calls that the resources of all three kinds of pool forward to.
class cupool_allocator {
 public:
  static constexpr const char* name = "cupool";
  static constexpr bool can_cache = true;

  explicit cupool_allocator(const memory_pool_base& pool) : pool_(pool) {}

  void* allocate(CUstream stream, std::size_t bytes) {
    if (!may_overflow_) return pool_.allocate(stream, bytes);
    try {
      has_overflowed_ = false;
      void* const hit = pool_.try_hit(stream, bytes);
      return hit != nullptr || bytes == 0 ? hit : pool_.allocate_on_device(stream, bytes);
    } catch (const out_of_memory&) {
      has_overflowed_ = true;
      return pool_.allocate(stream, bytes);
    }
  }
  [[nodiscard]] bool has_just_overflowed() const noexcept { return has_overflowed_; }
  void free(CUstream stream, void* pointer, std::size_t bytes) { pool_.deallocate(stream, pointer, bytes); }

  [[nodiscard]] pool_statistics statistics() const { return pool_.peek_statistics(); }
  [[nodiscard]] pool_snapshot snapshot() const { return pool_.peek_snapshot(); }

 private:
  detail::pool_access pool_;
  const bool may_overflow_ = pool_.overflow_size() != 0;
  bool has_overflowed_ = false;
};

/// Makes the driver calls behind cudaMallocAsync and cudaFreeAsync, on the driver pool under `pool`.
class driver_allocator {
 public:
  static constexpr const char* name = "cudaMallocAsync";
  static constexpr bool can_cache = false;  ///< So its driver pool has just the limit that was asked for.

  explicit driver_allocator(const memory_pool_base& pool)
      : pool_(pool), native_(pool.get()), own_stream_(detail::pool_access{pool}.service().stream()) {
    pool.set_attribute(attributes::reuse_allow_internal_dependencies, true);  // The driver's default.
  }

  void* allocate(CUstream stream, std::size_t bytes) {
    ++calls_;
    const CUdeviceptr block =
        bytes > detail::largest_request
            ? 0
            : detail::allocate_from_pool(native_, bytes, stream != nullptr ? stream : own_stream_);
    if (block == 0) throw out_of_memory{bytes, 0, 0, 0};
    if (stream == nullptr) detail::synchronize(own_stream_);
    return reinterpret_cast<void*>(block);
  }

  static bool has_just_overflowed() noexcept { return false; }

  void free(CUstream stream, void* pointer, std::size_t /*bytes*/) {
    ++calls_;
    detail::free_to_pool(reinterpret_cast<CUdeviceptr>(pointer), stream != nullptr ? stream : own_stream_);
  }

  [[nodiscard]] pool_statistics statistics() const {
    pool_statistics result = pool_.statistics();
    result.driver_calls += calls_;
    return result;
  }

 private:
  const memory_pool_base& pool_;
  CUmemoryPool native_;
  CUstream own_stream_;
  std::uint64_t calls_ = 0;
};

}  // namespace cupool::replay
