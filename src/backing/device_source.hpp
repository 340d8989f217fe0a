// The source of a device pool: a driver pool, beside the pages of its graph groups.
#pragma once

#include "driver_pool.hpp"
#include "high_water.hpp"
#include "page_map.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Once it has had any pages, its figures are the sums of both.
class device_source : public owned_pool_source {
 public:
  device_source(int device, const memory_pool_properties& properties)
      : owned_pool_source{memory_kind::device, location::device(device), device, properties},
        limit_{std::min(native_limit(properties), largest_request)} {
    const driver_scope scope{service};
    // Another process could not import a block on pages.
    if (properties.allocation_handle_type == cudaMemHandleTypeNone && why_no_pages(device).empty())
      abilities_.scratch = &scratch_.emplace(service, SIZE_MAX, scratch_range,
                                             [this](std::size_t coming) { return note_growth(coming); });
  }

  std::uintptr_t acquire(std::size_t bytes, CUstream stream) override {
    if (!has_used_pool_) has_used_pool_ = true;
    const std::uintptr_t base = owned_pool_source::acquire(bytes, stream);
    const bool is_too_much = base != 0 && has_had_pages_ && !note_growth(0);
    return is_too_much && release({base, bytes}, stream) ? 0 : base;
  }

  bool release(extent span, CUstream stream) noexcept override {
    for (page_map* map : {can().remapper, can().scratch}) {
      if (stream == nullptr && map != nullptr && map->page_at(span.base).size != 0)
        return map->unmap(span), true;
    }
    return owned_pool_source::release(span, stream);
  }

  /// Unmapping follows no stream.
  bool delay_releases_until(CUevent event) noexcept override {
    return !has_had_pages_ && owned_pool_source::delay_releases_until(event);
  }

  void trim_to(std::size_t keep) override {
    for (page_map* map : maps()) map->finish_unmapping();
    owned_pool_source::trim_to(saturating_minus(keep, page_bytes()));
  }

  void set_limit(std::size_t bytes) override {
    owned_pool_source::set_limit(bytes);
    limit_ = bytes <= largest_request ? bytes + margin_of(bytes) : 0;
  }

  std::size_t attribute(CUmemPool_attribute which) override {
    const std::size_t native = owned_pool_source::attribute(which);
    for (figure* one : {&reserved_, &used_}) {
      if (which == one->current) return native + page_bytes();
      if (which == one->high && has_had_pages_)
        return one->peak.raise_to(std::max(native, attribute(one->current)));
    }
    return native;
  }

  void set_attribute(CUmemPool_attribute which, std::size_t value) override {
    owned_pool_source::set_attribute(which, value);
    for (figure* one : {&reserved_, &used_}) {
      if (which != one->high) continue;
      one->peak.reset();
      attribute(which);
    }
  }

  bool is_accessible_from(int device) override {
    for (page_map* map : maps()) {
      if (!map->is_accessible_from(device)) return false;
    }
    return owned_pool_source::is_accessible_from(device);
  }

  void set_access_from(int device, permission wanted) override {
    for (page_map* map : maps()) map->set_access_from(device, wanted);
    owned_pool_source::set_access_from(device, wanted);
  }

  bool has_ended(waiting for_users) override {
    for (page_map* map : maps()) {
      if (!map->finish_unmapping()) return false;
    }
    return owned_pool_source::has_ended(for_users);
  }

 protected:
  /// Says whether the pages, the driver's pool and the `coming` bytes fit the limit together, of which the
  /// driver knows nothing.
  bool note_growth(std::size_t coming) noexcept try {
    has_had_pages_ = true;
    const relaxed_capture relaxed;
    const auto sum = [&](const figure& one) {
      return page_bytes() + (has_used_pool_ ? owned_pool_source::attribute(one.current) : 0);
    };
    const auto fits = [&] {
      const std::size_t limit = limit_;
      return limit == 0 || !has_used_pool_ || sum(reserved_) + coming <= limit + driver_chunk;
    };
    if (!fits()) owned_pool_source::trim_to(0);
    if (!fits()) return false;
    for (figure* one : {&reserved_, &used_}) one->peak.raise_to(sum(*one));
    return true;
  } catch (...) {
    return true;  // The next reading makes up for it.
  }

 private:
  /// Each block of a group's graphs has addresses of its own.
  static constexpr std::size_t scratch_range = std::size_t{16} << 30;

  struct figure {
    const CUmemPool_attribute current, high;
    high_water peak{};
  };

  std::vector<page_map*> maps() {
    std::vector<page_map*> all;
    for (page_map* map : {can().remapper, can().scratch}) {
      if (map != nullptr) all.push_back(map);
    }
    return all;
  }

  std::size_t page_bytes() noexcept {
    return (can().remapper != nullptr ? can().remapper->bytes() : 0) + (scratch_ ? scratch_->bytes() : 0);
  }

  std::atomic<std::size_t> limit_;  ///< With its margin. Zero is none.
  std::optional<page_map> scratch_;
  std::atomic<bool> has_used_pool_{false};
  std::atomic<bool> has_had_pages_{false};
  figure reserved_{CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT, CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH};
  figure used_{CU_MEMPOOL_ATTR_USED_MEM_CURRENT, CU_MEMPOOL_ATTR_USED_MEM_HIGH};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
