#include <algorithm>
#include <patterns/draw.hpp>
#include <patterns/patterns.hpp>

namespace cupool::patterns {
namespace {

/// Jobs move from stream to stream. Each keeps some blocks for a while, and uses others only for one kernel.
class random_run {
 public:
  random_run(program& p, std::uint64_t seed) : p_{p}, random_{seed} {
    for (lane& one : lanes_) one.on = p.machine.new_stream();
    for (std::size_t& size : sizes_) size = random_.between(smallest_, largest_);
  }

  void run() {
    for (int job = 0; job < jobs; ++job) run_job();
    for (lane& one : lanes_) p_.put_all(one.on, one.kept);
  }

 private:
  static constexpr int jobs = 120;

  /// A stream, with the blocks that it uses.
  struct lane {
    stream on = nullptr;
    std::vector<block> kept;
  };

  /// Zero, for never, half of the time.
  std::size_t odds(std::size_t longest) { return random_.one_in(2) ? 0 : random_.between(1, longest); }

  std::size_t next_size() {
    return sizes_.empty() ? random_.between(smallest_, largest_) : sizes_[random_.below(sizes_.size())];
  }

  void run_job() {
    lane& last = lanes_[current_];
    current_ = random_.below(lanes_.size());
    lane& now = lanes_[current_];
    if (random_.one_in(follow_odds_)) p_.machine.order_after(now.on, last.on);

    std::vector<block> temporaries;
    for (std::size_t left = random_.between(1, longest_job_); left > 0; --left) step(now, temporaries);
    p_.machine.work(now.on, 1 + static_cast<unsigned>(random_.below(8)));
    if (random_.one_in(fork_odds_)) {
      fork(now, temporaries);
    } else {
      p_.put_all(now.on, temporaries);
    }

    if (random_.one_in(wait_odds_)) p_.machine.synchronize(now.on);
    if (random_.one_in(end_odds_)) replace(now);
  }

  void step(lane& now, std::vector<block>& temporaries) {
    const block made = p_.get(now.on, next_size());
    const bool keep = random_.one_in(keep_odds_);
    std::vector<block>& among = keep ? now.kept : temporaries;
    among.push_back(made);
    if (among.size() <= (keep ? most_kept_ : most_temporaries_)) return;
    block dropped = random_.take_from(among);
    p_.put(now.on, dropped);
  }

  /// Another stream finishes the job, and frees its blocks.
  void fork(const lane& from, std::vector<block>& temporaries) {
    stream helper = lanes_[random_.below(lanes_.size())].on;
    p_.machine.order_after(helper, from.on);
    p_.machine.work(helper, 2);
    p_.put_all(helper, temporaries);
    if (joins_) p_.machine.order_after(from.on, helper);
  }

  /// A new stream inherits the blocks.
  void replace(lane& ending) {
    stream heir = p_.machine.new_stream();
    p_.machine.order_after(heir, ending.on);
    p_.machine.destroy(std::exchange(ending.on, heir));
  }

  program& p_;
  draw random_;
  std::vector<lane> lanes_{random_.between(1, 64)};
  const std::size_t largest_ = random_.between(MiB / 4, 256 * MiB);
  const std::size_t smallest_ = random_.between(256, largest_);
  /// If there are none, each size is new.
  std::vector<std::size_t> sizes_ = std::vector<std::size_t>(odds(24));
  const std::size_t longest_job_ = random_.between(4, 400);
  const std::size_t most_temporaries_ = random_.between(1, std::min<std::size_t>(400, 2048 * MiB / largest_));
  const std::size_t most_kept_ = random_.between(1, 100);
  const std::size_t keep_odds_ = odds(50);
  const std::size_t follow_odds_ = odds(4);
  const std::size_t fork_odds_ = odds(8);
  const bool joins_ = random_.one_in(2);
  const std::size_t wait_odds_ = odds(16);
  const std::size_t end_odds_ = odds(32);
  std::size_t current_ = 0;
};

}  // namespace

pattern random_pattern(std::uint64_t seed) {
  return {"seed " + std::to_string(seed), [seed](program& p) { random_run{p, seed}.run(); }};
}

}  // namespace cupool::patterns
