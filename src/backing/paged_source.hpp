// The source of a pool on pages: its page map, beside a driver pool for what exceeds its threshold.
#pragma once

#include "device_source.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The driver's pool keeps nothing for reuse, since pages do that.
class paged_source final : public device_source {
 public:
  /// Throws `cuda_error` with `cudaErrorNotSupported` if the machine cannot give it pages.
  paged_source(int device, const memory_pool_properties& properties)
      : device_source{device, properties}, threshold_{properties.release_threshold} {
    const context_scope scope{service.context()};
    const std::string action = creation_of(memory_kind::device, place()) + " with backing::pages";
    if (const std::string reason = why_no_pages(device); !reason.empty()) unsupported(action, reason);
    const std::size_t total = read_device_memory().total;
    const std::size_t limit =
        properties.max_pool_size != 0 ? std::min(properties.max_pool_size, total) : total;
    // Holes need addresses too.
    abilities_.most_bytes = total;
    abilities_.remapper = &pages_.emplace(service, total, round_up(std::min(total, 4 * limit), zone),
                                          [this](std::size_t coming) { return note_growth(coming); });
    if (properties.allocation_handle_type != cudaMemHandleTypeNone) {
      pages_->make_shareable();
      if (!pages_->is_shareable()) unsupported(action, "the device cannot share pages");
    }
    if (!pages_->addresses.widen(round_up(std::min(limit, least_range), zone)))
      unsupported(action, "the process has no address space left for it");
    device_source::set_attribute(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0);
  }

  [[nodiscard]] backing kind() const noexcept override { return backing::pages; }

  std::size_t attribute(CUmemPool_attribute which) override {
    return which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? threshold_.load() : device_source::attribute(which);
  }

  void set_attribute(CUmemPool_attribute which, std::size_t value) override {
    which == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD ? threshold_.store(value)
                                               : device_source::set_attribute(which, value);
  }

 private:
  /// With less, every large block would need a range of its own.
  static constexpr std::size_t least_range = 256 * mebibyte;

  std::optional<page_map> pages_;
  std::atomic<std::size_t> threshold_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
