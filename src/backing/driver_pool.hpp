// The driver's memory pool as a source: one that cupool makes, or one of the user's.
#pragma once

#include <memory>

#include "../base/surroundings.hpp"
#include "../driver/event.hpp"
#include "native_creation.hpp"
#include "pool_source.hpp"
#include "pool_succession.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Allocations with no stream use the service stream.
class driver_pool_source : public pool_source {
 public:
  std::uintptr_t acquire(std::size_t bytes, CUstream stream) override {
    if (stream != nullptr) return pools_.allocate(bytes, stream);
    stream = service.stream();
    const CUdeviceptr base = pools_.allocate(bytes, stream);
    try {
      if (base != 0) synchronize(stream);
    } catch (...) {
      release({base, bytes}, stream);
      throw;
    }
    return base;
  }

  bool release(extent span, CUstream stream) noexcept override try {
    if (stream != nullptr) {
      const relaxed_capture relaxed;
      free_to_pool(span.base, stream);
    } else {
      const driver_scope scope{service};
      free_to_pool(span.base, service.stream());
    }
    return true;
  } catch (...) {
    return false;
  }

  void trim_to(std::size_t keep) override {
    synchronize(service.stream());
    if (keep <= largest_request) pools_.trim_to(keep);
  }

  std::optional<reservation> usage() noexcept override try {
    const relaxed_capture relaxed;
    return reservation{attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
                       attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)};
  } catch (...) {
    return std::nullopt;
  }

  [[nodiscard]] CUmemoryPool handle() const noexcept override { return pools_.present(); }
  [[nodiscard]] location place() const noexcept override { return place_; }
  std::size_t attribute(CUmemPool_attribute which) override { return pools_.attribute(which); }
  void set_attribute(CUmemPool_attribute which, std::size_t value) override {
    pools_.set_attribute(which, value);
  }
  bool is_accessible_from(int device) override { return has_access(handle(), device); }
  void set_access_from(int device, permission wanted) override { pools_.set_access(device, wanted); }

  bool delay_releases_until(CUevent event) noexcept override try {
    make_wait(service.stream(), event);
    follows_users_work_ = true;
    return true;
  } catch (...) {
    return false;
  }

 protected:
  using pool_source::pool_source;

  pool_succession pools_;
  location place_;
  bool follows_users_work_ = false;  ///< Of the service stream.
};

/// Someone else's pool, which cupool never tunes or destroys.
class wrapped_pool_source final : public driver_pool_source {
 public:
  wrapped_pool_source(CUmemoryPool theirs, int device) : driver_pool_source{device} {
    pools_.start(theirs);
    abilities_.has_other_users = true;
    // To compute-sanitizer, a stream is not ordered after the synchronises from before its creation.
    const relaxed_capture relaxed;
    if (under_compute_sanitizer()) service.stream();
  }

  /// This pool may have made the service stream wait for any other.
  void try_trim_to(std::size_t keep) override {
    if (surely_has_no_work(service.stream())) return trim_to(keep);
    if (keep <= largest_request) pools_.trim_to(keep);
  }

  void set_limit(std::size_t /*bytes*/) override {
    refuse("set max_pool_size of a wrapped pool",
           "cupool never tunes one: hand it over with from_native_handle");
  }

  bool has_ended(waiting /*for_users*/) override { return true; }
};

class owned_pool_source : public driver_pool_source {
 public:
  /// `device` is the GPU that the pool is for.
  owned_pool_source(memory_kind kind, location place, int device, const memory_pool_properties& properties)
      : driver_pool_source{device}, kind_{kind}, is_adopted_{false}, properties_{properties} {
    const driver_scope scope{service};
    const native_pool made = create_native_pool(kind, place, device, properties);
    pools_.start(made.handle);
    place_ = made.place;
    decompresses_ = made.decompresses;
    take_ownership();
    write_attribute(pools_.present(), CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, properties.release_threshold);
    if (kind == memory_kind::device) revoke_peers(pools_.present(), device);
    prepare();
  }

  /// Over a pool of the user's, which stays the user's until `take_ownership`.
  owned_pool_source(memory_kind kind, CUmemoryPool theirs, int device)
      : driver_pool_source{device}, kind_{kind}, is_adopted_{true} {
    const driver_scope scope{service};
    pools_.start(theirs);
    if (kind == memory_kind::device) place_ = location::device(device);
    prepare();
  }

  void take_ownership() noexcept { owner_.reset(pools_.present()); }

  [[nodiscard]] std::optional<bool> decompresses() const noexcept override {
    return is_adopted_ ? std::nullopt : std::optional{decompresses_};
  }

  /// Managed pools have no limit of the driver's, and that of an adopted one is not cupool's to lift.
  void set_limit(std::size_t bytes) override {
    const std::size_t fixed = properties_.max_pool_size;
    if (fixed == 0 || bytes <= fixed || kind_ == memory_kind::managed || successor_ != nullptr) return;
    const std::string action = "raise max_pool_size above " + std::to_string(fixed);
    if (properties_.allocation_handle_type != cudaMemHandleTypeNone && kind() == backing::driver_pool)
      refuse(action,
             "a shareable driver pool keeps the limit that it was created with: create it with a higher one, "
             "or none, and lower that");
    memory_pool_properties unlimited = properties_;
    unlimited.max_pool_size = 0;
    owned_pool made{create_at(kind_, place_, service.device(), unlimited, action).handle, destroy_pool};
    pools_.hand_over_to(made.get(), place_);
    successor_ = std::move(made);
  }

  void begin_to_end() override {
    if (ending_) return;
    // From now on, any synchronise in the program releases what has been freed.
    set_attribute(CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, 0);
    trim_to(0);
    ending_ = true;
  }

  /// `destroy_pool` must not run ahead of the frees.
  bool has_ended(waiting for_users) override {
    if (follows_users_work_ && for_users == waiting::forbidden && !surely_has_no_work(service.stream()))
      return false;
    await_releases();
    return true;
  }

  void end_unused() override {
    if (kind_ == memory_kind::device)
      pools_.for_each([&](CUmemoryPool pool) { revoke_peers(pool, service.device()); });
  }

 private:
  using owned_pool = std::unique_ptr<CUmemPoolHandle_st, void (*)(CUmemoryPool)>;

  void prepare() {
    // A wait that the driver slips in could deadlock kernels that wait for each other.
    write_attribute(pools_.present(), CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0);
    if (kind_ == memory_kind::pinned) open_to_gpus();
  }

  /// Host pools start with no GPU access. Another GPU's refusal shows in `is_accessible_from`.
  void open_to_gpus() {
    set_access(pools_.present(), service.device(), permission::granted);
    for (int device = device_count(); device-- > 0;) {
      if (device != service.device() && (is_adopted_ || reaches_pinned_pools(device, place_)))
        try_set_access(pools_.present(), device, permission::granted);
    }
  }

  const memory_kind kind_;
  const bool is_adopted_;
  const memory_pool_properties properties_{};  ///< At its creation.
  bool decompresses_ = false;
  owned_pool owner_{nullptr, destroy_pool}, successor_{nullptr, destroy_pool};
  bool ending_ = false;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
