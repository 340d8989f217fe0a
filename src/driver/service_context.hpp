// Where a pool makes the driver calls that belong to no stream of the user's.
#pragma once

#include "stream.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The primary context of a pool's device, and a stream there that no user work delays. Both are made at
/// first use and again after a device reset, which can block.
class service_context {
 public:
  explicit service_context(int device) noexcept : device_{device} {}
  service_context(const service_context&) = delete;
  service_context& operator=(const service_context&) = delete;
  ~service_context() {
    if (stream_ != nullptr && !context_.surely_alive()) abandon_stream();
  }

  [[nodiscard]] int device() const noexcept { return device_; }

  CUcontext context() CUPOOL_UNLOCKED {
    const mutex_lock lock{mutex_};
    return refresh();
  }

  CUstream stream() CUPOOL_UNLOCKED {
    mutex_lock lock{mutex_};
    CUcontext context = refresh();
    if (stream_ != nullptr) return stream_.get();
    lock.unlock();  // Creating or destroying a stream can block.
    const context_guard guard{context};
    unique_stream made = make_stream();
    const mutex_lock again{mutex_};
    if (stream_ == nullptr) stream_ = std::move(made);  // Another thread may have been first.
    return stream_.get();
  }

 private:
  CUcontext refresh() CUPOOL_REQUIRES(mutex_) {
    if (context_.destroyed()) {
      abandon_stream();
      context_ = context_ref::of(retain_primary_context(device_));
    }
    return context_.handle;
  }

  /// It has gone with its context.
  void abandon_stream() noexcept CUPOOL_REQUIRES(mutex_) {
    [[maybe_unused]] CUstream gone = stream_.release();
  }

  const int device_;
  mutex mutex_;
  context_ref context_ CUPOOL_GUARDED_BY(mutex_);
  unique_stream stream_ CUPOOL_GUARDED_BY(mutex_);
};

/// Relaxes capture mode, and lends the service context to a thread that has none.
class driver_scope {
 public:
  explicit driver_scope(service_context& service) CUPOOL_UNLOCKED
      : borrowed_{current_context().handle == nullptr},
        guard_{borrowed_ ? service.context() : nullptr} {}

  /// If so, a default stream does not mean here what it meant to the caller.
  [[nodiscard]] bool borrowed_context() const noexcept { return borrowed_; }

 private:
  relaxed_capture relaxed_;
  bool borrowed_;
  context_guard guard_;
};

/// Makes the primary context of `device` current.
class device_scope {
 public:
  explicit device_scope(int device) : guard_{retain_primary_context(device)} {}

 private:
  relaxed_capture relaxed_;  ///< First, since retaining the context may start it.
  context_guard guard_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
