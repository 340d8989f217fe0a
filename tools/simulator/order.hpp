// Happens-before, as vector clocks that forget whatever the host has seen end.
#pragma once

#include <algorithm>
#include <cstdint>
#include <memory>
#include <vector>

namespace cupool::simulator {

/// What is left of a stream for as long as its work matters. Work is numbered across the whole machine.
struct queue {
  std::uint64_t id;
  const std::uint64_t* context_observed;
  std::uint64_t observed = 0;
  std::uint64_t synchronized = 0;  ///< Observed by a synchronise, and not only by a query.
};

struct work {
  std::shared_ptr<queue> on;
  std::uint64_t number = 0;

  [[nodiscard]] bool synchronized() const {
    return number <= std::max(on->synchronized, *on->context_observed);
  }
  [[nodiscard]] bool observed() const {
    return !on || number <= std::max(on->observed, *on->context_observed);
  }
};

/// The work that comes before some point, and the time at which all of it has ended.
struct clock {
  std::vector<work> latest;
  std::uint64_t ends_at = 0;

  [[nodiscard]] bool follows(const work& earlier) const {
    return earlier.observed() || std::any_of(latest.begin(), latest.end(), [&](const work& known) {
             return known.on == earlier.on && known.number >= earlier.number;
           });
  }

  void add(const work& earlier) {
    for (work& known : latest) {
      if (known.on != earlier.on) continue;
      known.number = std::max(known.number, earlier.number);
      return;
    }
    latest.push_back(earlier);
  }

  void join(const clock& other) {
    if (&other == this) return;
    for (const work& earlier : other.latest) add(earlier);
    latest.erase(std::remove_if(latest.begin(), latest.end(), [](const work& w) { return w.synchronized(); }),
                 latest.end());
    ends_at = std::max(ends_at, other.ends_at);
  }

  void observe() const {
    for (const work& known : latest) known.on->observed = std::max(known.on->observed, known.number);
  }
};

}  // namespace cupool::simulator
