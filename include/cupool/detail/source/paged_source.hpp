// The source of a pool on pages: its page map, beside a driver pool for what pages cannot serve.
#pragma once

#include <cupool/detail/source/driver_pool.hpp>
#include <cupool/detail/source/page_map.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Its figures are the sums of both. The driver's pool keeps nothing for reuse, since pages do that.
class paged_source final : public owned_pool_source {
 public:
  /// Throws `cuda_error` with `cudaErrorNotSupported` if the machine cannot give it pages.
  paged_source(int device, const memory_pool_properties& properties)
      : owned_pool_source{memory_kind::device, location::device(device), device, properties},
        threshold_{properties.release_threshold} {
    const context_scope scope{service.context()};
    const std::string action = creation_of(memory_kind::device, place()) + " with backing::pages";
    if (const std::string reason = why_no_pages(device); !reason.empty()) unsupported(action, reason);
    const std::size_t total = read_device_memory().total;
    const std::size_t limit =
        properties.max_pool_size != 0 ? std::min(properties.max_pool_size, total) : total;
    // Holes need addresses too.
    pages_.emplace(service, total, round_up(std::min(total, 4 * limit), zone));
    if (!pages_->addresses.widen(round_up(std::min(limit, least_range), zone)))
      unsupported(action, "the process has no address space left for it");
    owned_pool_source::set_attribute(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0);
  }

  [[nodiscard]] page_map* pages() noexcept override { return &*pages_; }

  std::uintptr_t acquire(std::size_t bytes, CUstream stream) override {
    has_used_pool_ = true;
    const std::uintptr_t base = owned_pool_source::acquire(bytes, stream);
    note_growth();
    return base;
  }

  void note_growth() noexcept override {
    for (peak* one : {&reserved_, &used_}) {
      std::size_t now = pages_->bytes();
      try {
        if (has_used_pool_) now += owned_pool_source::attribute(one->current);
      } catch (...) {  // NOLINT(bugprone-empty-catch): the next reading makes up for it.
      }
      one->raise_to(now);
    }
  }

  void trim_to(std::size_t keep) override {
    pages_->finish_unmapping();
    owned_pool_source::trim_to(saturating_minus(keep, pages_->bytes()));
  }

  std::size_t attribute(CUmemPool_attribute which) override {
    if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return threshold_;
    for (peak* one : {&reserved_, &used_}) {
      if (which != one->current && which != one->high) continue;
      const std::size_t now = owned_pool_source::attribute(one->current) + pages_->bytes();
      return which == one->current ? now : one->raise_to(now);
    }
    return owned_pool_source::attribute(which);
  }

  void set_attribute(CUmemPool_attribute which, std::size_t value) override {
    if (which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return threshold_.store(value);
    owned_pool_source::set_attribute(which, value);
    for (peak* one : {&reserved_, &used_}) {
      if (which != one->high) continue;
      one->bytes = 0;
      attribute(which);
    }
  }

  bool is_accessible_from(int device) override {
    return pages_->is_accessible_from(device) && owned_pool_source::is_accessible_from(device);
  }

  void set_access_from(int device, permission wanted) override {
    pages_->set_access_from(device, wanted);
    owned_pool_source::set_access_from(device, wanted);
  }

  bool has_ended(waiting for_users) override {
    return pages_->finish_unmapping() && owned_pool_source::has_ended(for_users);
  }

 private:
  /// With less, every large block would need a range of its own.
  static constexpr std::size_t least_range = 256 * mebibyte;

  struct peak {
    const CUmemPool_attribute current, high;
    std::atomic<std::size_t> bytes{0};

    std::size_t raise_to(std::size_t now) noexcept {
      std::size_t before = bytes;
      while (before < now && !bytes.compare_exchange_weak(before, now)) continue;
      return std::max(before, now);
    }
  };

  std::optional<page_map> pages_;
  std::atomic<std::size_t> threshold_;
  std::atomic<bool> has_used_pool_{false};
  peak reserved_{CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH};
  peak used_{CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_HIGH};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
