// The driver's memory pool as a source: one that cupool makes, or one of the user's.
#pragma once

#include <memory>

#include "../base/surroundings.hpp"
#include "../driver/event.hpp"
#include "native_creation.hpp"
#include "pool_source.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Allocations with no stream use the service stream.
class driver_pool_source : public pool_source {
 public:
  std::uintptr_t acquire(std::size_t bytes, CUstream stream) override {
    if (stream != nullptr) return allocate_from_pool(native_.handle, bytes, stream);
    stream = service.stream();
    const CUdeviceptr base = allocate_from_pool(native_.handle, bytes, stream);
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
    if (keep <= largest_request) trim_pool(native_.handle, keep / driver_chunk * driver_chunk);
  }

  std::optional<reservation> usage() noexcept override try {
    const relaxed_capture relaxed;
    return reservation{attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT),
                       attribute(CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH)};
  } catch (...) {
    return std::nullopt;
  }

  [[nodiscard]] CUmemoryPool handle() const noexcept override { return native_.handle; }
  [[nodiscard]] location place() const noexcept override { return native_.place; }
  std::size_t attribute(CUmemPool_attribute which) override { return read_attribute(native_.handle, which); }
  void set_attribute(CUmemPool_attribute which, std::size_t value) override {
    write_attribute(native_.handle, which, value);
  }
  bool is_accessible_from(int device) override { return has_access(native_.handle, device); }
  void set_access_from(int device, permission wanted) override { set_access(native_.handle, device, wanted); }

  bool delay_releases_until(CUevent event) noexcept override try {
    make_wait(service.stream(), event);
    follows_users_work_ = true;
    return true;
  } catch (...) {
    return false;
  }

 protected:
  using pool_source::pool_source;

  native_pool native_{};
  bool follows_users_work_ = false;  ///< Of the service stream.
};

/// Someone else's pool, which cupool never tunes or destroys.
class wrapped_pool_source final : public driver_pool_source {
 public:
  wrapped_pool_source(CUmemoryPool theirs, int device) : driver_pool_source{device} {
    native_.handle = theirs;
    abilities_.has_other_users = true;
    // To compute-sanitizer, a stream is not ordered after the synchronises from before its creation.
    const relaxed_capture relaxed;
    if (under_compute_sanitizer()) service.stream();
  }

  bool has_ended(waiting /*for_users*/) override { return true; }
};

class owned_pool_source : public driver_pool_source {
 public:
  /// `device` is the GPU that the pool is for.
  owned_pool_source(memory_kind kind, location place, int device, const memory_pool_properties& properties)
      : driver_pool_source{device}, kind_{kind}, is_adopted_{false} {
    const driver_scope scope{service};
    native_ = create_native_pool(kind, place, device, properties);
    take_ownership();
    write_attribute(native_.handle, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, properties.release_threshold);
    if (kind == memory_kind::device) revoke_peers(native_.handle, device);
    prepare();
  }

  /// Over a pool of the user's, which stays the user's until `take_ownership`.
  owned_pool_source(memory_kind kind, CUmemoryPool theirs, int device)
      : driver_pool_source{device}, kind_{kind}, is_adopted_{true} {
    const driver_scope scope{service};
    native_ = {theirs, kind == memory_kind::device ? location::device(device) : location::none()};
    prepare();
  }

  void take_ownership() noexcept { owner_.reset(native_.handle); }

  [[nodiscard]] std::optional<bool> decompresses() const noexcept override {
    return is_adopted_ ? std::nullopt : std::optional{native_.decompresses};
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
    if (kind_ == memory_kind::device) revoke_peers(native_.handle, service.device());
  }

 private:
  void prepare() {
    // A wait that the driver slips in could deadlock kernels that wait for each other.
    write_attribute(native_.handle, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0);
    if (kind_ == memory_kind::pinned) open_to_gpus();
  }

  /// Host pools start with no GPU access. Another GPU's refusal shows in `is_accessible_from`.
  void open_to_gpus() {
    set_access(native_.handle, service.device(), permission::granted);
    for (int device = device_count(); device-- > 0;) {
      if (device != service.device() && (is_adopted_ || reaches_pinned_pools(device, native_.place)))
        try_set_access(native_.handle, device, permission::granted);
    }
  }

  const memory_kind kind_;
  const bool is_adopted_;
  std::unique_ptr<CUmemPoolHandle_st, void (*)(CUmemoryPool)> owner_{nullptr, destroy_pool};
  bool ending_ = false;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
