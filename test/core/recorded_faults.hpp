// Collects what reaches the handler of memory faults.
#pragma once

#include <cupool/checks.hpp>
#include <mutex>
#include <utility>
#include <vector>

namespace cupool::test {

class recorded_faults {
 public:
  recorded_faults() { take(); }
  recorded_faults(const recorded_faults&) = delete;
  recorded_faults& operator=(const recorded_faults&) = delete;
  ~recorded_faults() { set_memory_fault_handler(previous_); }

  static std::vector<memory_fault> take() {
    const std::lock_guard lock{mutex_};
    return std::exchange(all_, {});
  }

  /// Empty if there is none.
  static std::string take_reports() {
    std::string text;
    for (const memory_fault& fault : take()) text += fault.report();
    return text;
  }

 private:
  static inline std::mutex mutex_;
  static inline std::vector<memory_fault> all_;

  memory_fault_handler previous_ = set_memory_fault_handler([](const memory_fault& fault) {
    const std::lock_guard lock{mutex_};
    all_.push_back(fault);
  });
};

}  // namespace cupool::test
