// The recorded streams on which another thread begins and ends captures.
//
// The contract forbids a free during that, since the driver can crash. This spares a program that breaks the
// rule often. It cannot foresee a first capture.
#pragma once

#include <optional>
#include <unordered_map>

#include "../driver/faults.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class contested_streams {
 public:
  /// Whether `recorded` is contested. Empty if it has to be watched first: it is new to the pool, or it
  /// captures while the freeing stream does not.
  [[nodiscard]] std::optional<bool> verdict(CUstream recorded, bool freed_in_capture) const {
    const auto known = watched_.find(recorded);
    if (known == watched_.end()) return std::nullopt;
    if (known->second || freed_in_capture || is_capturing(recorded) != true) return known->second;
    return std::nullopt;
  }

  /// Takes the result of `captures_change_on`, and gives the verdict. A contested stream stays so.
  bool note(CUstream recorded, bool changed) {
    if (watched_.size() >= most_remembered) forget_all();
    return watched_[recorded] |= changed;
  }

  void forget_all() noexcept { watched_.clear(); }

 private:
  /// Nothing says when a stream is gone, so this bounds the host memory.
  static constexpr std::size_t most_remembered = 4096;

  std::unordered_map<CUstream, bool> watched_;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
