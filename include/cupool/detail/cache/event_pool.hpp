// What a pool keeps in each regular context that it serves: spare events, and a stream for one callback.
#pragma once

#include <array>
#include <cupool/detail/driver/context.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Creating or destroying an event blocks for as long as any thread waits for room in a launch queue. So
/// events are made ahead of need, and kept until the pool ends.
///
/// Construction, destruction and `make_batch` can block. The rest needs the pool's mutex.
class event_pool {
 public:
  /// Enough for as many streams with one fence pending. Making them takes about 80 microseconds.
  static constexpr std::size_t batch = 128;

  explicit event_pool(context_ref context) : context_{context} {
    expect_batch();
    start_callback_thread();
    for (CUevent event : make_batch()) give(event);
  }
  event_pool(const event_pool&) = delete;
  event_pool& operator=(const event_pool&) = delete;
  ~event_pool() {
    if (!surely_alive()) return;
    for (CUevent event : spare_) driver().event_destroy(event);
    driver().stream_destroy(callback_stream_);
  }

  [[nodiscard]] const context_ref& context() const noexcept { return context_; }
  [[nodiscard]] std::size_t spare() const noexcept { return spare_.size(); }

  /// The context's. Once that is known to be destroyed, its handle is left alone.
  [[nodiscard]] CUresult status() noexcept {
    const CUresult result = destroyed_ ? CUDA_ERROR_CONTEXT_IS_DESTROYED : context_.status();
    destroyed_ = result == CUDA_ERROR_CONTEXT_IS_DESTROYED;
    return result;
  }

  /// For clean-up, which gets no later chance, and so asks twice.
  [[nodiscard]] bool surely_alive() noexcept {
    return status() == CUDA_SUCCESS || (!destroyed_ && context_.surely_alive());
  }

  /// Makes room, so that `give` never allocates.
  void expect_batch() { spare_.reserve(spare_.capacity() + batch); }

  /// Null for those that the driver refuses.
  [[nodiscard]] std::array<CUevent, batch> make_batch() const noexcept {
    std::array<CUevent, batch> made{};
    if (driver().context_push(context_.handle) != CUDA_SUCCESS) return made;
    const relaxed_capture relaxed;
    for (CUevent& event : made) {
      if (driver().event_create(&event, CU_EVENT_DISABLE_TIMING) != CUDA_SUCCESS) event = nullptr;
    }
    CUcontext popped = nullptr;
    driver().context_pop(&popped);
    return made;
  }

  /// There must be one.
  CUevent take() noexcept {
    CUevent event = spare_.back();
    spare_.pop_back();
    return event;
  }

  /// Ignores null.
  void give(CUevent event) noexcept {
    if (event != nullptr) spare_.push_back(event);
  }

 private:
  /// Driver 580 deadlocks if it first needs its callback thread while a thread exits, as it does when that
  /// thread's default stream still has work that follows a pool allocation on any stream. An empty callback
  /// starts it in good time. It gets a stream of its own, since it may queue behind the program's callbacks.
  /// That stream lasts as long as the pool, because under compute-sanitizer destroying a stream waits for it.
  void start_callback_thread() {
    const relaxed_capture relaxed;
    const context_guard guard{context_.handle};
    driver().stream_create.checked(&callback_stream_, CU_STREAM_NON_BLOCKING);
    if (const CUresult result = driver().launch_host_function(callback_stream_, [](void*) {}, nullptr)) {
      driver().stream_destroy(callback_stream_);
      throw_cuda_error(result, driver().launch_host_function.symbol);
    }
  }

  const context_ref context_;
  bool destroyed_ = false;
  CUstream callback_stream_ = nullptr;
  std::vector<CUevent> spare_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
