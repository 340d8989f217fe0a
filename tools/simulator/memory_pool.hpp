// The driver's stream-ordered pool: best fit over addresses, backed by chunks of 32 MiB that it can remap.
#pragma once

#include <cuda.h>
#include <sys/mman.h>

#include <algorithm>
#include <array>
#include <list>
#include <map>
#include <new>
#include <set>
#include <simulator/order.hpp>
#include <simulator/range_map.hpp>
#include <unordered_map>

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
    add_hole(space_);
  }
  memory_pool(const memory_pool&) = delete;
  memory_pool& operator=(const memory_pool&) = delete;
  ~memory_pool() {
    if (mapped_) munmap(reinterpret_cast<void*>(space_.begin), host_space);
  }

  CUmemPoolProps properties;
  std::set<int> access;
  std::uint64_t last_free_at = 0;
  /// By CUmemPool_attribute.
  std::array<std::uint64_t, 9> attributes{0, 1, 1, 1};

  [[nodiscard]] bool on_device() const {
    return properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED &&
           properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE;
  }
  [[nodiscard]] range space() const { return space_; }
  [[nodiscard]] std::size_t reserved() const { return attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT]; }

  /// Zero if the pool would have to reserve more than `limit`.
  std::uintptr_t allocate(std::size_t bytes, const clock& stream, std::uint64_t now, std::size_t limit) {
    if (properties.maxSize != 0) limit = std::min(limit, (properties.maxSize + chunk - 1) / chunk * chunk);
    release_frees([&](const pending_free& free) { return free.ends_at <= now; });
    const std::size_t size = spaced(bytes);
    std::uintptr_t address = reuse_in_order(size, stream);
    if (address == 0) address = take_hole(size, limit);
    if (address != 0)
      raise(CU_MEMPOOL_ATTR_USED_MEM_CURRENT, attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] + bytes);
    return address;
  }

  void free(range where, const work& freed, std::uint64_t ends_at) {
    last_free_at = std::max(last_free_at, ends_at);
    attributes[CU_MEMPOOL_ATTR_USED_MEM_CURRENT] -= where.end - where.begin;
    pending_.push_back({{where.begin, where.begin + spaced(where.end - where.begin)}, freed, ends_at});
  }

  /// Only frees that a synchronise has covered count.
  void trim(std::size_t keep) {
    if (reserved() <= keep) return;
    release_frees([](const pending_free& free) { return free.freed.synchronized(); });
    attributes[CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT] =
        std::max(chunk_users_.size() * chunk, (keep + chunk - 1) / chunk * chunk);
  }

 private:
  static constexpr std::size_t host_space = std::size_t{4} << 30;

  struct pending_free {
    range where;
    work freed;
    std::uint64_t ends_at;
  };

  static std::size_t spaced(std::size_t bytes) { return (bytes + 511) / 512 * 512; }

  /// Each high-water mark follows its current value among the attributes.
  void raise(CUmemPool_attribute current, std::uint64_t value) {
    attributes[current] = std::max(attributes[current], value);
    attributes[current + 1] = std::max(attributes[current + 1], attributes[current]);
  }

  std::uintptr_t reuse_in_order(std::size_t size, const clock& stream) {
    for (auto free = pending_.begin(); free != pending_.end(); ++free) {
      const range whole = free->where;
      if (whole.end - whole.begin < size || !stream.follows(free->freed)) continue;
      free->where.begin += size;
      count_users({whole.begin, whole.begin + size}, 1);
      if (free->where.begin != whole.end) count_users(free->where, 1);
      count_users(whole, -1);
      if (free->where.begin == whole.end) pending_.erase(free);
      return whole.begin;
    }
    return 0;
  }

  std::uintptr_t take_hole(std::size_t size, std::size_t limit) {
    const auto fit = holes_by_size_.lower_bound({size, 0});
    if (size > limit || fit == holes_by_size_.end()) return 0;
    const range hole{fit->second, fit->second + fit->first};
    const range taken{hole.begin, hole.begin + size};
    count_users(taken, 1);
    if (chunk_users_.size() * chunk > limit) {
      count_users(taken, -1);
      return 0;
    }
    remove_hole(hole);
    if (taken.end != hole.end) add_hole({taken.end, hole.end});
    raise(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, chunk_users_.size() * chunk);
    return taken.begin;
  }

  template <class Ready>
  void release_frees(Ready ready) {
    pending_.remove_if([&](const pending_free& free) {
      if (!ready(free)) return false;
      count_users(free.where, -1);
      range merged = free.where;
      if (const auto upper = holes_.find(merged.end); upper != holes_.end()) {
        merged.end = upper->second;
        remove_hole({upper->first, upper->second});
      }
      if (const auto after = holes_.lower_bound(merged.begin);
          after != holes_.begin() && std::prev(after)->second == merged.begin) {
        const auto lower = std::prev(after);
        merged.begin = lower->first;
        remove_hole({lower->first, lower->second});
      }
      add_hole(merged);
      return true;
    });
  }

  void count_users(range where, int change) {
    for (std::size_t i = (where.begin - space_.begin) / chunk; i <= (where.end - 1 - space_.begin) / chunk;
         ++i) {
      chunk_users_[i] += change;
      if (chunk_users_[i] == 0) chunk_users_.erase(i);
    }
  }

  void add_hole(range hole) {
    holes_.emplace(hole.begin, hole.end);
    holes_by_size_.emplace(hole.end - hole.begin, hole.begin);
  }

  void remove_hole(range hole) {
    holes_.erase(hole.begin);
    holes_by_size_.erase({hole.end - hole.begin, hole.begin});
  }

  bool mapped_;
  range space_{};
  std::map<std::uintptr_t, std::uintptr_t> holes_;
  std::set<std::pair<std::size_t, std::uintptr_t>> holes_by_size_;
  std::list<pending_free> pending_;
  std::unordered_map<std::size_t, int> chunk_users_;
};

}  // namespace cupool::simulator
