// What the checkers of a process share, and their part in its exit.
#pragma once

#include <cstdlib>

#include "../base/observer.hpp"
#include "survey.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe.
class check_hub final : public exit_observer {
 public:
  static constexpr const char* process_wide_name = "checks";

  /// Until it is set, all the frameworks' work is on the legacy stream of one GPU.
  std::atomic<bool> has_other_streams{false};

  void add(checker_state& checks) {
    const std::lock_guard lock{mutex_};
    all_.push_back(&checks);
    process().at_exit = this;
  }

  void remove(checker_state& checks) noexcept {
    const std::lock_guard lock{mutex_};
    all_.erase(std::find(all_.begin(), all_.end(), &checks));
  }

  void note_stream(CUstream stream, int device) noexcept {
    if (stream == nullptr || has_other_streams.load(std::memory_order_relaxed)) return;
    int first = no_device;
    if (stream != CU_STREAM_LEGACY ||
        (!first_device_.compare_exchange_strong(first, device) && first != device))
      has_other_streams = true;
  }

  bool awaits_its_free(const void* pointer) noexcept {
    bool is_found = false;
    for_each([&](checker_state& checks) {
      const mutex_lock lock{checks.lock};
      const block_ptr block = checks.blocks.live_around(pointer);
      is_found = is_found || (block && !block->is_given_up);
    });
    return is_found;
  }

  void before_exit() noexcept override {
    if (driver_started()) for_each([](checker_state& checks) { examine_before_exit(checks); });
  }

  void freed_too_late(const void* pointer) noexcept override {
    for_each([&](checker_state& checks) {
      const mutex_lock lock{checks.lock};
      if (const block_ptr block = checks.blocks.live_at(pointer)) block->is_given_up = true;
    });
  }

  void after_globals() noexcept override {
    for_each([](checker_state& checks) { report_leaks(checks); });
  }

  /// For tests.
  void forget_streams() noexcept {
    has_other_streams = false;
    first_device_ = no_device;
  }

 private:
  static constexpr int no_device = -1;

  /// A handler may make and end pools meanwhile.
  template <class Visit>
  void for_each(Visit visit) {
    const std::lock_guard lock{mutex_};
    for (std::size_t i = 0; i < all_.size(); ++i) visit(*all_[i]);
  }

  std::atomic<int> first_device_{no_device};
  std::recursive_mutex mutex_;  ///< It comes before any checker's.
  std::vector<checker_state*> all_;
};

inline check_hub& hub() noexcept { return process_wide<check_hub>(); }

}  // namespace detail
CUPOOL_END_NAMESPACE
