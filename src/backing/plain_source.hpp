// The source of a pool with `backing::plain`. It has no driver pool, and so stands in for one's attributes.
#pragma once

#include <array>
#include <set>

#include "../driver/virtual_memory.hpp"
#include "high_water.hpp"
#include "native_creation.hpp"
#include "plain_memory.hpp"
#include "pool_source.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// For a pinned pool that registers its memory. A named node is never replaced.
inline location choose_node(location wanted, int device, const std::string& action) {
  if (wanted == location::host()) return wanted;
  const bool named = wanted != location::none();
  const bool has_choice = numa_nodes().size() > 1;
  for (const location node : named ? std::vector{wanted} : nodes_for(device)) {
    if (!has_choice || can_place_on_node(node.id)) return node;
  }
  if (named)
    unsupported(action, "the kernel refuses to place memory there; a container may need CAP_SYS_NICE");
  return location::host();
}

class plain_source final : public pool_source, allocation_joiner {
 public:
  /// `device` is the GPU that the pool is for.
  plain_source(memory_kind kind, location place, int device, const memory_pool_properties& properties)
      : pool_source{device}, kind_{kind} {
    const std::string action = creation_of(kind, place) + " with backing::plain";
    check_sizes(properties, action);
    if (place.type == location::kind::numa) require_node(place.id, action);
    const context_scope scope{service.context()};
    const context_ref context = context_ref::of(service.context());
    using method = plain_memory::method;
    if (kind == memory_kind::device) {
      memory_.emplace(method::device, place, context, read_device_memory().total);
    } else if (kind == memory_kind::managed) {
      require_managed_memory(place, action);
      memory_.emplace(method::managed, place, context, SIZE_MAX);
    } else if (all_devices_take_registered_memory()) {
      memory_.emplace(method::registered, choose_node(place, device, action), context, host_memory_size());
    } else {
      if (place.type == location::kind::numa && numa_nodes().size() > 1)
        unsupported(action, "a GPU cannot use registered host memory, so no node can be chosen");
      memory_.emplace(method::host, place == location::none() ? location::host() : place, context,
                      host_memory_size());
    }
    abilities_.releases_in_order = false;
    if (kind == memory_kind::pinned) abilities_.joiner = this;
    abilities_.most_bytes = memory_->most_bytes();
    settings_[CU_MEMPOOL_ATTR_RELEASE_THRESHOLD] = properties.release_threshold;
    settings_[CU_MEMPOOL_ATTR_REUSE_FOLLOW_EVENT_DEPENDENCIES] =
        settings_[CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC] = 1;
    decompresses_ = kind == memory_kind::device && has_decompression(device);
  }

  [[nodiscard]] std::optional<context_ref> owning_context() const noexcept override {
    return memory_->context();
  }

  void share_with_children() noexcept override { memory_->in_child = inheritance::shared; }

  std::uintptr_t acquire(std::size_t bytes, CUstream /*stream*/) override { return join({}, bytes); }

  [[nodiscard]] bool can_join() const noexcept override { return memory_->can_join(); }

  std::uintptr_t join(const std::vector<extent>& parts, std::size_t bytes) override {
    const std::uintptr_t base = memory_->allocate(bytes, parts);
    note_growth();
    return base;
  }

  bool release(extent span, [[maybe_unused]] CUstream stream) noexcept override {
    CUPOOL_ASSERT(stream == nullptr);
    memory_->release(span);
    return true;
  }

  void trim_to(std::size_t /*keep*/) override { memory_->finish_releasing(); }
  void try_trim_to(std::size_t /*keep*/) override {}

  std::optional<reservation> usage() noexcept override {
    const std::size_t now = memory_->bytes();
    return reservation{now, reserved_.raise_to(now)};
  }

  [[nodiscard]] backing kind() const noexcept override { return backing::plain; }
  [[nodiscard]] std::optional<bool> decompresses() const noexcept override { return decompresses_; }
  [[nodiscard]] CUmemoryPool handle() const noexcept override { return nullptr; }
  [[nodiscard]] location place() const noexcept override { return memory_->place(); }

  std::size_t attribute(CUmemPool_attribute which) override {
    if (which <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return settings_[which];
    high_water* const peak = peak_of(which);
    return peak != nullptr ? peak->raise_to(memory_->bytes()) : memory_->bytes();
  }

  void set_attribute(CUmemPool_attribute which, std::size_t value) override {
    if (which <= CU_MEMPOOL_ATTR_RELEASE_THRESHOLD) return settings_[which].store(value);
    peak_of(which)->reset();
    note_growth();
  }

  bool is_accessible_from(int device) override {
    const mutex_lock lock{mutex_};
    return kind_ != memory_kind::device || device == service.device() || peers_.count(device) != 0;
  }

  void set_access_from(int device, permission wanted) override {
    if (wanted != permission::granted) {
      if (wanted == permission::denied && !is_accessible_from(device)) return;
      refuse("limit access from device " + std::to_string(device),
             "with backing::plain, a GPU reaches either all ordinary allocations of the process or none");
    }
    if (kind_ != memory_kind::device) return;
    const device_scope scope{device};
    enable_peer_access(memory_->context().handle);
    const mutex_lock lock{mutex_};
    peers_.insert(device);
  }

  bool has_ended(waiting /*for_users*/) override { return memory_->finish_releasing(); }

 private:
  void require_managed_memory(location preferred, const std::string& action) const {
    const std::string name = "device " + std::to_string(service.device());
    if (device_attribute(CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, service.device()) == 0)
      unsupported(action, name + " has no managed memory");
    if (preferred.type == location::kind::device &&
        device_attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, preferred.id) == 0)
      unsupported(action, name + " lacks concurrent managed access, and so cannot be preferred");
  }

  void note_growth() noexcept {
    for (high_water* peak : {&reserved_, &used_}) peak->raise_to(memory_->bytes());
  }

  high_water* peak_of(CUmemPool_attribute which) noexcept {
    if (which == CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH) return &reserved_;
    return which == CU_MEMPOOL_ATTR_USED_MEM_HIGH ? &used_ : nullptr;
  }

  const memory_kind kind_;

  bool decompresses_ = false;
  std::optional<plain_memory> memory_;
  /// By attribute. They are only remembered.
  std::array<std::atomic<std::size_t>, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD + 1> settings_{};
  high_water reserved_, used_;
  mutex mutex_;
  std::set<int> peers_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
