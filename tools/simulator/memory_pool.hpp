// The driver's stream-ordered pool: best fit over addresses, backed by chunks of 32 MiB that it can remap.
//
// Freed memory stays its stream's until a synchronise covers the free, or the pool runs short and finds it
// ended. Until then it merges only with that stream's other frees, and its chunks cannot be remapped. Another
// stream can have it if it follows the free through events. test/core/footprint.cpp holds this model to the
// real driver.
#pragma once

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <map>
#include <new>
#include <simulator/access_list.hpp>
#include <simulator/fit_index.hpp>
#include <simulator/order.hpp>
#include <variant>
#include <vector>

namespace cupool::simulator {

class memory_pool {
 public:
  static constexpr std::size_t chunk = std::size_t{32} << 20;

  /// Device memory gets addresses that no process maps.
  memory_pool(const CUmemPoolProps& created, std::uint64_t serial, bool host_pages)
      : properties{created}, mapped_{host_pages && !on_device()} {
    if (!mapped_) {
      space_ = {((serial % 4096) + 1) << 47, (((serial % 4096) + 1) << 47) + (std::size_t{1} << 46)};
    } else {
      void* const base = mmap(nullptr, host_space, PROT_READ | PROT_WRITE,
                              MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
      if (base == MAP_FAILED) throw std::bad_alloc{};
      space_ = range::of(base, host_space);
    }
    holes_.add(space_);
  }
  memory_pool(const memory_pool&) = delete;
  memory_pool& operator=(const memory_pool&) = delete;
  ~memory_pool() {
    if (mapped_) munmap(reinterpret_cast<void*>(space_.begin), host_space);
  }

  CUmemPoolProps properties;
  access_list access;
  std::uint64_t last_free_at = 0;
  /// By CUmemPool_attribute.
  std::array<std::uint64_t, 9> attributes{0, 1, 1, 1};

  [[nodiscard]] bool on_device() const {
    return properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
           properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  }
  /// A pinned pool that no GPU can reach, whose blocks so have no work to be ordered after.
  [[nodiscard]] bool is_out_of_reach() const {
    return properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED && access.was_never_set();
  }
  [[nodiscard]] range space() const { return space_; }
  [[nodiscard]] std::size_t reserved() const { return attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT]; }

  /// Zero if the pool would have to reserve more than `limit`. As a last resort, it may make `stream` wait.
  std::uintptr_t allocate(std::size_t bytes, const queue& own, clock& stream, std::uint64_t now,
                          std::size_t limit) {
    if (properties.maxSize != 0) limit = std::min(limit, whole_chunks(properties.maxSize));
    const std::size_t size = spaced(bytes);
    std::uintptr_t address = take_own(size, own);
    if (address == 0) address = take_hole(size, reserved());
    if (address == 0 && attributes[CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES] != 0)
      address =
          take_pending(size, stream, [&](const pending_free& free) { return stream.follows(free.freed); });
    if (address == 0 && attributes[CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC] != 0)
      release_frees([&](const pending_free& free) { return free.ends_at <= now; });
    if (address == 0) address = take_hole(size, limit);
    if (address == 0 && attributes[CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES] != 0)
      address = take_pending(size, stream, [](const pending_free&) { return true; });
    if (address != 0)
      raise(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] + bytes);
    return address;
  }

  void free(range where, const work& freed, std::uint64_t ends_at) {
    last_free_at = std::max(last_free_at, ends_at);
    attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] -= where.size();
    pending_[freed.on->id].add({where.begin, where.begin + spaced(where.size())}, {freed, ends_at});
  }

  /// What a trim could release.
  std::size_t idle_bytes() {
    trim(SIZE_MAX);
    return reserved() - chunks_in_use_ * chunk;
  }

  /// Only frees that a synchronise has covered count.
  void trim(std::size_t keep) {
    release_frees([](const pending_free& free) { return free.freed.synchronized(); });
    if (reserved() > keep)
      attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT] = std::max(chunks_in_use_ * chunk, whole_chunks(keep));
  }

 private:
  static constexpr std::size_t host_space = std::size_t{4} << 30;

  struct pending_free {
    work freed;
    std::uint64_t ends_at;
  };
  using stream_frees = fit_index<pending_free>;

  static std::size_t spaced(std::size_t bytes) { return (bytes + 511) / 512 * 512; }
  static std::size_t whole_chunks(std::size_t bytes) { return (bytes + chunk - 1) / chunk * chunk; }

  /// Each high-water mark follows its current value among the attributes.
  void raise(CUmemPool_attribute current, std::uint64_t value) {
    attributes[current] = std::max(attributes[current], value);
    attributes[current + 1] = std::max(attributes[current + 1], attributes[current]);
  }

  std::uintptr_t take_own(std::size_t size, const queue& own) {
    const auto frees = pending_.find(own.id);
    if (frees == pending_.end()) return 0;
    const auto* const fit = frees->second.best_fit(size, [](const auto&) { return true; });
    return fit != nullptr ? frees->second.take(*fit, size).begin : 0;
  }

  /// Puts `stream` behind the free.
  template <class Usable>
  std::uintptr_t take_pending(std::size_t size, clock& stream, Usable usable) {
    stream_frees* from = nullptr;
    const stream_frees::piece* best = nullptr;
    for (auto& [id, frees] : pending_) {
      const auto* const fit = frees.best_fit(size, [&](const auto& piece) { return usable(piece.value); });
      if (fit == nullptr || (best != nullptr && best->where.size() <= fit->where.size())) continue;
      from = &frees;
      best = fit;
    }
    if (best == nullptr) return 0;
    if (!stream.follows(best->value.freed)) stream.join({{best->value.freed}, best->value.ends_at});
    return from->take(*best, size).begin;
  }

  std::uintptr_t take_hole(std::size_t size, std::size_t limit) {
    const auto* const fit = size <= limit ? holes_.best_fit(size, [](const auto&) { return true; }) : nullptr;
    if (fit == nullptr) return 0;
    const range wanted{fit->where.begin, fit->where.begin + size};
    std::size_t needed = chunks_in_use_;
    for_each_chunk(wanted, [&](std::size_t in_use, std::size_t) { needed += in_use == 0 ? 1 : 0; });
    if (needed * chunk > limit) return 0;
    for_each_chunk(wanted, [](std::size_t& in_use, std::size_t bytes) { in_use += bytes; });
    chunks_in_use_ = needed;
    raise(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, needed * chunk);
    return holes_.take(*fit, size).begin;
  }

  template <class Ready>
  void release_frees(Ready ready) {
    for (auto frees = pending_.begin(); frees != pending_.end();) {
      frees->second.remove_if([&](const stream_frees::piece& piece) {
        if (!ready(piece.value)) return false;
        for_each_chunk(piece.where, [&](std::size_t& in_use, std::size_t bytes) {
          in_use -= bytes;
          chunks_in_use_ -= in_use == 0 ? 1 : 0;
        });
        holes_.add(piece.where);
        return true;
      });
      frees = frees->second.empty() ? pending_.erase(frees) : std::next(frees);
    }
  }

  /// Visits each chunk's bytes in use, with the bytes of `where` that lie in it.
  template <class Visit>
  void for_each_chunk(range where, Visit visit) {
    const range offsets{where.begin - space_.begin, where.end - space_.begin};
    bytes_in_use_.resize(std::max(bytes_in_use_.size(), whole_chunks(offsets.end) / chunk));
    for (std::size_t i = offsets.begin / chunk; i * chunk < offsets.end; ++i)
      visit(bytes_in_use_[i], std::min(offsets.end, (i + 1) * chunk) - std::max(offsets.begin, i * chunk));
  }

  bool mapped_;
  range space_{};
  fit_index<std::monostate> holes_;
  std::map<std::uint64_t, stream_frees> pending_;  ///< By the id of their queue.
  std::vector<std::size_t> bytes_in_use_;  ///< Of each chunk: allocated, or freed but still its stream's.
  std::size_t chunks_in_use_ = 0;
};

}  // namespace cupool::simulator
