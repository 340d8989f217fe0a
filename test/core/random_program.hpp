// A random but correct CUDA program on the simulated driver. Whatever goes wrong in it is cupool's fault.
#pragma once

#include <algorithm>
#include <array>
#include <core/bystander.hpp>
#include <core/recorded_faults.hpp>
#include <core/subject.hpp>
#include <cstring>
#include <map>
#include <optional>
#include <random>
#include <set>
#include <simulator/machine.hpp>
#include <src/driver/native_pool.hpp>

namespace cupool::test {

enum class host_memory { unused, for_sleep_and_overflow };

/// It has checks if the environment asks for them, and must then get no report.
class random_program {
 public:
  random_program(std::uint64_t seed, backing source, host_memory host = host_memory::unused)
      : random_{seed}, machine_{describe_machine()}, uses_host_{host != host_memory::unused} {
    memory_pool_properties properties;
    if (one_in(3)) properties.max_pool_size = (8 + below(120)) * MiB;
    if (one_in(6)) properties.release_threshold = below(32) * MiB;
    if (uses_host_ && one_in(2)) properties.max_pool_size = (8 + below(60)) * MiB;
    if (uses_host_) properties.overflow_size = overflow_size_ = below(128) * MiB;
    cap_ = properties.max_pool_size;
    const variant other{std::array{kind::device, kind::pinned, kind::managed}[below(3)], !one_in(6), source};
    pool_.emplace(source == backing::pages ? on_pages : other, properties);
    tenant_.emplace(*pool_, "tenant");
    if (one_in(2)) group_.emplace(pool_->pool());
    largest_shift_ = (source == backing::pages ? 13 : 10) + below(7);
    most_blocks_ = std::size_t{4} << below(6);
    streams_ = {{CU_STREAM_LEGACY}, {CU_STREAM_PER_THREAD}};
    for (std::size_t count = 1 + below(5); count > 0; --count) streams_.push_back(new_stream());
    // With checks, a launch that is held up keeps other threads from launching on its stream.
    if (one_in(2) && pool_->access().checks() == nullptr)
      bystander_.emplace(machine_, *pool_, seed, cap_ != 0, [this] { return any_eager_stream(); });
    failing_ = one_in(2);
    if (failing_) machine_.fail_randomly(seed, 10 + below(300), 100);
  }

  /// Throws std::logic_error with what went wrong.
  void run(std::uint64_t operations) {
    for (std::uint64_t steps = 0; operations_ < operations;) {
      try {
        step();
      } catch (const out_of_memory&) {
        require(cap_ != 0, "an uncapped pool ran out of memory");
      } catch (const cuda_error&) {
        require(failing_ || cap_ != 0, "a driver call failed unprovoked");
      }
      machine_.set_device(0);
      check_violations();
      if (++steps % steps_between_validations == 0) pool_->access().validate();
    }
    pool_->access().validate();
    finish();
  }

  [[nodiscard]] simulator::machine& machine() { return machine_; }

 private:
  static constexpr int the_cpu = -1;
  static constexpr std::uint64_t steps_between_validations = 16;

  struct stream {
    CUstream handle;
    CUcontext context = nullptr;  ///< If it has one of its own, which ends with it.
    int capture = 0;
  };

  struct block {
    void* pointer;
    std::size_t bytes;
    int user;                ///< The stream that is ordered after every use, or `the_cpu` if all have ended.
    int capture = 0;         ///< That it was allocated in.
    bool touched = false;    ///< If not, any stream may free it.
    bool read_only = false;  ///< Others may be reading it.
    std::uint32_t value = 0;
    std::vector<int> recorded{};
    bool scoped = false;
  };

  struct graph {
    CUgraph handle;
    int capture;
  };

  static void require(bool condition, const std::string& failure) {
    if (!condition) throw std::logic_error{failure};
  }

  std::size_t below(std::size_t limit) { return random_() % limit; }
  bool one_in(std::size_t n) { return below(n) == 0; }
  int any_stream() { return static_cast<int>(below(streams_.size())); }
  CUstream handle(int index) { return index == the_cpu ? nullptr : streams_[index].handle; }
  int capture_of(int index) { return index == the_cpu ? 0 : streams_[index].capture; }
  bool any_capture() {
    return std::any_of(streams_.begin(), streams_.end(), [](const stream& s) { return s.capture != 0; });
  }

  /// Whether work queued on its user now would run in order with its other uses.
  bool usable(const block& item) { return item.capture == capture_of(item.user); }

  simulator::machine_description describe_machine() {
    simulator::machine_description description;
    description.gpus.resize(2);
    description.recycle_stream_handles = !one_in(4);
    if (one_in(4)) description.largest_range = 512 * MiB;
    return description;
  }

  stream new_stream() {
    machine_.set_device(one_in(4) ? 1 : 0);
    CUcontext own = one_in(5) ? machine_.create_green_context() : nullptr;
    if (own != nullptr) machine_.set_context(own);
    CUstream created = machine_.create_stream(one_in(4));
    machine_.set_device(0);
    return {created, own};
  }

  /// For the bystander, which has other default streams. Null if the one that was drawn will not do.
  CUstream any_eager_stream() {
    const int on = any_stream();
    return on >= 2 && capture_of(on) == 0 ? handle(on) : nullptr;
  }

  void step() {
    ++operations_;
    if (uses_host_ && one_in(150)) return bystander_ ? bystander_->sit_out([&] { nap(); }) : nap();
    const std::size_t choice = below(1000);
    const int on = any_stream();
    if (choice < 330 || blocks_.empty())
      return blocks_.size() < most_blocks_ ? allocate(one_in(12) ? the_cpu : on) : free_any();
    block& item = blocks_[below(blocks_.size())];
    if (choice < 620) return free_any();
    if (choice < 680) return use(item);
    if (choice < 700) return resize(item);
    if (choice < 760) return hand_over(item, on);
    if (choice < 790) return read_elsewhere(item, on);
    if (choice < 800) return add_early_edge(on, any_stream());
    if (choice < 815) return free_on_a_branch(on, any_stream());
    if (choice < 850) return capture_of(on) == 0 ? machine_.keep_busy(handle(on), below(60)) : void();
    if (choice < 910) return machine_.advance(below(25));
    if (choice < 925) return synchronize(on);
    if (choice < 933) return replace_stream(on);
    if (choice < 937) return burst(on);
    if (choice < 939) return relay(one_in(4) ? the_cpu : any_stream(), on);
    if (choice < 945) return begin_capture(on);
    if (choice < 963) return join_capture(on, any_stream());
    if (choice < 978) return end_capture(on);
    if (choice < 988) return launch_or_destroy(on);
    if (choice < 991) return lend_or_return(item);
    if (choice < 992) return void(pool_->pool().try_trim_to(below(32) * MiB));
    if (choice < 993) return move_limit();
    if (choice < 996) return check_books(), void(pool_->pool().check());
    if (choice < 998) return any_capture() ? void() : pool_->trim(one_in(2) ? 0 : below(64) * MiB);
    if (one_in(8))
      pool_->pool().set_attribute(attributes::release_threshold, one_in(2) ? SIZE_MAX : below(32) * MiB);
  }

  /// Sometimes as a thread with no context, or with another device current, would make it.
  template <class Call>
  void call_pool(int on, Call call) {
    if (one_in(20) && (on == the_cpu || on >= 2 || (on == 0 && one_in(2))))
      machine_.set_device(on != 0 && one_in(2) ? 1 : -1);
    call();
    machine_.set_device(0);
  }

  /// Sleeps as a rule, frees some blocks meanwhile, and wakes.
  void nap() {
    if (any_capture()) return;
    const memory_pool_base& pool = pool_->pool();
    const contents what = one_in(4) ? contents::discard : contents::keep;
    try {
      if (!one_in(3)) pool.sleep(what);
    } catch (const cuda_error&) {
      require(failing_, "a sleep failed unprovoked");
    } catch (const std::invalid_argument& error) {
      require(!pool.is_asleep() && std::strstr(error.what(), "release_threshold") != nullptr, error.what());
    }
    for (block& item : blocks_) {
      if (what == contents::discard && pool.is_asleep()) item.value = 0;
    }
    // No stream captures, so these frees launch nothing.
    for (std::size_t left = below(4); left > 0 && !blocks_.empty(); --left) free_any();
    do {
      try {
        if (one_in(4)) pool_->trim();
        pool.wake(one_in(3) ? backups::keep : backups::release);
      } catch (const cuda_error&) {
        require(failing_, "a wake failed unprovoked");
      }
    } while (pool.is_asleep());
    for (block& item : blocks_) {
      if (item.value != 0 && usable(item) && item.user != the_cpu) {
        machine_.expect(handle(item.user), item.pointer, item.bytes, item.value);
        item.touched = true;
      }
    }
  }

  void move_limit() {
    if (cap_ == 0) return;
    const std::size_t wanted = (8 + below(120)) * MiB;
    highest_cap_ = std::max({highest_cap_, cap_, wanted});
    const auto note = [&] { cap_ = pool_->pool().max_pool_size(); };
    try {
      pool_->pool().set_max_pool_size(wanted);
    } catch (const cuda_error&) {
      note();
      throw;
    }
    note();
  }

  /// Each third block is in a scope of its own, whose handle goes at once.
  void* request(int on, std::size_t bytes, std::size_t alignment, bool scoped) {
    const subject from = scoped ? subject{scoped_subject{*tenant_, "query"}.resource()} : *pool_;
    void* const found = alignment == 256 && one_in(4) ? from.try_allocate(handle(on), bytes) : nullptr;
    return found != nullptr ? found : from.allocate(handle(on), bytes, alignment);
  }

  void require_within_cap() {
    const pool_statistics now = pool_->access().peek_statistics();
    // What did not fit under a lowered cap has overflowed.
    require(cap_ == 0 || now.live_bytes - now.host_bytes <=
                             (overflow_size_ != 0 ? std::max(cap_, highest_cap_) : cap_),
            "an allocation passed the cap");
    require(machine_.count().host_page_bytes <= overflow_size_, "overflow passed its limit");
  }

  void allocate(int on) {
    allocate(on, one_in(4) ? last_size_ : 1 + below(std::size_t{256} << below(largest_shift_)));
  }

  void allocate(int on, std::size_t bytes) {
    const std::size_t alignment = one_in(16) ? std::size_t{1} << below(22) : 256;
    last_size_ = bytes;
    void* pointer = nullptr;
    const bool scoped = one_in(3);
    call_pool(on, [&] { pointer = request(on, bytes, alignment, scoped); });
    require_within_cap();
    machine_.expect_unused(handle(on), pointer, bytes);

    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    require(address % std::max<std::size_t>(alignment, 256) == 0, "a block is misaligned");
    enter(pointer, bytes);
    blocks_.push_back({pointer, bytes, on, capture_of(on)});
    blocks_.back().scoped = scoped;
    if (!one_in(4)) use(blocks_.back());
  }

  void use(block& item) {
    if (!usable(item)) return;
    if (item.value != 0 && (item.read_only || one_in(2))) {
      machine_.expect(handle(item.user), item.pointer, item.bytes, item.value);
    } else if (!item.read_only) {
      machine_.write(handle(item.user), item.pointer, item.bytes, item.value = ++last_value_);
    }
    item.touched = item.user != the_cpu;
  }

  void resize(block& item) {
    if (!usable(item) || item.user == the_cpu || item.scoped) return;
    const std::size_t bytes = 1 + below(std::min(2 * item.bytes, 256 * MiB));
    ends_.erase(reinterpret_cast<std::uintptr_t>(item.pointer) + item.bytes);
    const std::size_t before = item.bytes;
    const auto check = [&] {
      enter(item.pointer, item.bytes);
      if (item.value != 0)
        machine_.expect(handle(item.user), item.pointer, std::min(before, item.bytes), item.value);
      if (item.bytes > before) {
        // Its own readers may still be reading what an earlier, larger size had in its last granules.
        const std::size_t own = std::min(detail::round_up(before, 512), item.bytes);
        if (own != item.bytes)
          machine_.expect_unused(handle(item.user), static_cast<char*>(item.pointer) + own, item.bytes - own);
        item.value = 0;
      }
      item.touched = true;
    };
    try {
      if (pool_->resize(handle(item.user), item.pointer, before, bytes)) item.bytes = bytes;
    } catch (...) {
      check();
      throw;
    }
    check();
    if (detail::round_up(item.bytes, 256) > detail::round_up(before, 256)) require_within_cap();
  }

  void enter(const void* pointer, std::size_t bytes) {
    const auto address = reinterpret_cast<std::uintptr_t>(pointer);
    const auto next = ends_.upper_bound(address);
    require(next == ends_.end() || next->second >= address + bytes, "two live blocks overlap");
    ends_.emplace_hint(next, address + bytes, address);
  }

  void free_any() {
    std::swap(blocks_[below(blocks_.size())], blocks_.back());
    free_last();
  }

  void free_last() {
    const block item = std::move(blocks_.back());
    blocks_.pop_back();
    ends_.erase(reinterpret_cast<std::uintptr_t>(item.pointer) + item.bytes);
    int on = item.user;
    const bool only_a_graph_used_it = item.capture != 0 && (!usable(item) || one_in(20));
    if ((!item.touched && one_in(3)) || only_a_graph_used_it) on = one_in(4) ? the_cpu : any_stream();
    // In its own capture, a block's free must follow its uses like any other.
    if (item.touched && item.capture != 0 && capture_of(on) == item.capture) on = item.user;
    if (item.user == the_cpu && item.capture == 0 && !item.read_only && capture_of(on) != 0) {
      machine_.write(handle(on), item.pointer, item.bytes, ++last_value_);
    }
    call_pool(on, [&] { pool_->free(handle(on), item.pointer); });
  }

  bool follow(const block& item, int other) {
    if (!usable(item) || capture_of(other) != item.capture) return false;
    if (item.user != the_cpu) machine_.wait(handle(other), handle(item.user));
    return true;
  }

  void hand_over(block& item, int to) {
    if (follow(item, to)) item.user = to;
  }

  void read_elsewhere(block& item, int other) {
    if (item.value == 0 || !follow(item, other)) return;
    const bool at_once = handle(other) == CU_STREAM_PER_THREAD || one_in(2);
    const void* const inside = static_cast<char*>(item.pointer) + below(item.bytes);
    if (!at_once) pool_->record_stream(inside, handle(other));
    machine_.expect(handle(other), item.pointer, item.bytes, item.value);
    item.read_only = true;
    if (!at_once) return item.recorded.push_back(other);
    while (!try_record_use(inside, other)) require(failing_, "record_use failed unprovoked");
  }

  bool try_record_use(const void* pointer, int on) {
    try {
      return pool_->record_use(pointer, handle(on)), true;
    } catch (const cuda_error&) {
      return false;
    }
  }

  /// `on` waits only for the start of the last kernel of `other`, or of its own, and so gains no block.
  void add_early_edge(int on, int other) {
    if (capture_of(on) == 0 || capture_of(on) != capture_of(other)) return;
    if (on == other) return machine_.capture_kernel(handle(on), simulator::edge::programmatic);
    machine_.wait(handle(on), handle(other),
                  one_in(2) ? simulator::edge::programmatic : simulator::edge::launch_completion);
    if (one_in(2)) machine_.capture_kernel(handle(on));
  }

  /// Chance alone seldom makes a lane miss just after its block was freed behind an early edge.
  void free_on_a_branch(int on, int branch) {
    if (capture_of(on) == 0 || branch == on || branch == 0 || capture_of(branch) != 0) return;
    machine_.wait(handle(branch), handle(on));
    streams_[branch].capture = capture_of(on);
    const std::size_t bytes = MiB + 1 + below(2 * MiB);
    allocate(on, bytes);
    hand_over(blocks_.back(), branch);
    use(blocks_.back());
    free_last();
    add_early_edge(on, branch);
    allocate(on, bytes);
    free_last();
  }

  /// As an importer in another process would: it reads on a stream that the pool never hears of.
  void lend_or_return(block& item) {
    if (loan_) {
      machine_.synchronize(importer_);
      pool_->access().end_loan(*loan_);
      return loan_.reset();
    }
    if (item.value == 0 || item.capture != 0 || !usable(item)) return;
    loan_ = pool_->access().lend(item.pointer, item.bytes);
    if (item.user != the_cpu) machine_.wait(importer_, handle(item.user));
    machine_.expect(importer_, item.pointer, item.bytes, item.value);
    item.read_only = true;
  }

  void synchronize(int on) {
    if (capture_of(on) != 0) return;
    machine_.synchronize(handle(on));
    for (block& item : blocks_) {
      if (item.user == on && item.capture == 0 && one_in(2)) item.user = the_cpu, item.touched = false;
    }
  }

  void replace_stream(int on) {
    const int heir = any_stream();
    const auto records_it = [&](const block& b) {
      return std::count(b.recorded.begin(), b.recorded.end(), on) != 0;
    };
    if (on < 2 || capture_of(on) != 0 || capture_of(heir) != 0 ||
        std::any_of(blocks_.begin(), blocks_.end(), records_it))
      return;
    machine_.wait(importer_, handle(on));
    for (block& item : blocks_) {
      if (item.user == on && heir != on) hand_over(item, heir);
    }
    machine_.destroy_stream(handle(on));
    if (streams_[on].context != nullptr) machine_.destroy_context(streams_[on].context);
    streams_[on] = new_stream();
    const auto lives_there = [&](const block& b) { return b.user == on && b.capture == 0; };
    if (std::any_of(blocks_.begin(), blocks_.end(), lives_there)) machine_.wait(handle(on), importer_);
  }

  /// Enough frees for the stream's heap to stop fencing them.
  void burst(int on) {
    for (std::size_t left = below(90); left > 0; --left, operations_ += 2) {
      allocate(on);
      free_last();
    }
  }

  /// Enough frees of another's small blocks for the stream to fence them in batches.
  void relay(int from, int to) {
    for (std::size_t left = below(120); left > 0; --left, operations_ += 2) {
      allocate(from, 1 + below(16 * KiB));
      hand_over(blocks_.back(), to);
      use(blocks_.back());
      free_last();
    }
  }

  void begin_capture(int on) {
    if (on == 0 || capture_of(on) != 0) return;
    machine_.begin_capture(handle(on));
    streams_[on].capture = ++last_capture_;
    if (!group_ || one_in(4)) return;
    grouped_.insert(last_capture_);
    group_->join(handle(on));
  }

  void join_capture(int on, int other) {
    if (on == 0 || capture_of(other) == 0) return;
    if (capture_of(on) == 0 || capture_of(on) == capture_of(other)) {
      machine_.wait(handle(on), handle(other));
      streams_[on].capture = capture_of(other);
    }
    const auto depends_on_it = [&](const block& b) {
      return b.capture == capture_of(other) && (b.user == other || !b.recorded.empty());
    };
    if (one_in(3) && std::none_of(blocks_.begin(), blocks_.end(), depends_on_it)) {
      machine_.clear_capture_dependencies(handle(other));
    }
  }

  void end_capture(int on) {
    const int capture = capture_of(on);
    if (capture == 0) return;
    CUgraph ended = machine_.end_capture(handle(on));
    require(ended != nullptr || cap_ != 0, "a capture was broken");
    for (stream& member : streams_) {
      if (member.capture == capture) member.capture = 0;
    }
    if (ended != nullptr) graphs_.push_back({ended, capture});
  }

  void launch_or_destroy(int on) {
    if (graphs_.empty() || capture_of(on) != 0) return;
    std::swap(graphs_[below(graphs_.size())], graphs_.back());
    const graph item = graphs_.back();
    const bool launched = !one_in(4);
    const bool takes_turns = launched && grouped_.count(item.capture) != 0;
    if (takes_turns) machine_.wait(handle(on), group_order_);
    if (launched) machine_.launch(item.handle, handle(on));
    if (takes_turns) machine_.wait(group_order_, handle(on));
    if (launched && one_in(3)) return;
    machine_.destroy_graph(item.handle);
    graphs_.pop_back();
    for (block& escaped : blocks_) {
      if (launched && escaped.capture == item.capture)
        escaped.capture = 0, escaped.user = on, escaped.touched = true;
    }
  }

  void check_books() {
    const std::string inconsistency = pool_->inconsistency();
    require(inconsistency.empty(), inconsistency);
    std::size_t live = 0, scoped = 0;
    for (const block& item : blocks_) {
      live += detail::round_up(item.bytes, 256);
      scoped += item.scoped ? detail::round_up(item.bytes, 256) : 0;
    }
    require(tenant_->scope.live_bytes() == scoped, "a scope's live_bytes is wrong");
    const pool_statistics now = pool_->statistics();
    require(now.live_bytes == live, "live_bytes is wrong");
    const std::size_t most = std::max(cap_, highest_cap_),
                      margin = std::max(detail::margin_of(most), detail::zone);
    require(cap_ == 0 || now.live_bytes + now.cached_bytes - now.host_bytes <= most + margin,
            "the cap was passed");
  }

  void check_violations() {
    for (const std::string& violation : machine_.take_violations()) require(false, violation);
    for (const memory_fault& fault : reported_.take()) require(false, fault.report());
  }

  void finish() {
    bystander_.reset();
    group_.reset();
    for (int on = 0; on < static_cast<int>(streams_.size()); ++on) end_capture(on);
    while (!blocks_.empty()) free_any();
    require(tenant_->scope.live_bytes() == 0, "a scope has missed a free");
    tenant_.reset();
    if (loan_) {
      block unused{};
      lend_or_return(unused);
    }
    if (one_in(2)) pool_.reset();
    machine_.fail_randomly(0, 0, 0);
    for (const graph& item : graphs_) machine_.destroy_graph(item.handle);
    machine_.advance(1'000'000);
    require(!pool_ || pool_->drains(), "a trim left memory behind");
    pool_.reset();
    machine_.end_pools();
    check_violations();
    const simulator::census left = machine_.count();
    require(left.allocations + left.pools + left.ranges + left.pages + left.mappings == 0, "memory leaked");
    require(left.events + left.user_objects == 0, "an event or a user object leaked");
    require(left.streams == streams_.size(), "a stream leaked");
  }

  recorded_faults reported_;
  std::mt19937_64 random_;
  simulator::machine machine_;
  const bool uses_host_;
  CUstream importer_ = machine_.create_stream();
  CUstream group_order_ = machine_.create_stream();  ///< Follows the group's last launch.
  std::optional<subject> pool_;
  std::optional<scoped_subject> tenant_;
  std::optional<graph_group> group_;
  std::set<int> grouped_;  ///< Captures.
  std::optional<bystander> bystander_;
  std::size_t cap_ = 0, highest_cap_ = 0, overflow_size_ = 0, largest_shift_ = 0, most_blocks_ = 0,
              last_size_ = 1;
  bool failing_ = false;
  std::vector<stream> streams_;  ///< The legacy stream, the per-thread one, then created ones.
  std::vector<block> blocks_;
  std::map<std::uintptr_t, std::uintptr_t> ends_;  ///< Of the live blocks, to their starts.
  std::vector<graph> graphs_;
  std::optional<detail::loan> loan_;
  std::uint64_t operations_ = 0;
  std::uint32_t last_value_ = 0;
  int last_capture_ = 0;
};

}  // namespace cupool::test
