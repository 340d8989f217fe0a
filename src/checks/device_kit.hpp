// What checks need on one GPU. All pools share it, and it is made in advance, since making streams and events
// can block behind any stream's backlog.
#pragma once

#include <list>
#include <map>
#include <memory>

#include "../driver/event.hpp"
#include "../driver/service_context.hpp"
#include "../driver/sweep_kernel.hpp"
#include "../host/host_block.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What one launch needs until it is known to have ended. Its words are in pinned memory.
struct launch_slot {
  using result_words = std::array<shared_word, most_sweeps>;

  CUevent event;
  shared_word* started;  ///< The number of the last launch that had the slot.
  result_words* results;
};

struct eager_stream {
  CUstream handle;
  unsigned long long id;
};

/// Thread-safe. It is for one life of the device's primary context, but its results outlast that.
class device_kit {
 public:
  const context_ref context;
  const sweep_kernel kernel;

  /// The context is current.
  device_kit(int device, const sweep_kernel& loaded) CUPOOL_UNLOCKED : context{current_context()},
                                                                       kernel{loaded},
                                                                       device_{device} {
    kernel.load_into_current_context();
  }
  device_kit(const device_kit&) = delete;
  device_kit& operator=(const device_kit&) = delete;

  ~device_kit() {
    if (context.surely_alive()) return;
    for (unique_event& event : events_) [[maybe_unused]]
      CUevent gone = event.release();
    for (unique_stream& stream : streams_) [[maybe_unused]]
      CUstream gone = stream.release();
  }

  /// Before any other thread has it.
  void stock_up() CUPOOL_UNLOCKED {
    service_ = add_stream();
    add_slots(first_slots);
  }

  /// No user's work delays it.
  [[nodiscard]] eager_stream service() const noexcept { return service_; }

  /// A stream that may be made to wait for that one. It waits for no other, unless there are very many.
  eager_stream follower_of(unsigned long long stream_id) CUPOOL_UNLOCKED {
    mutex_lock lock{mutex_};
    auto found = std::find_if(followers_.begin(), followers_.end(),
                              [&](const follower& one) { return one.leader == stream_id; });
    if (found == followers_.end() && !followers_.empty()) {
      const follower oldest = followers_.front();
      const relaxed_capture relaxed;
      if (followers_.size() >= most_followers || surely_has_no_work(oldest.stream.handle))
        found = followers_.begin();
    }
    if (found != followers_.end()) {
      found->leader = stream_id;
      followers_.splice(followers_.end(), followers_, found);
      return found->stream;
    }
    lock.unlock();
    const eager_stream made = add_stream();
    lock.lock();
    followers_.push_back({made, stream_id});
    return made;
  }

  launch_slot take_slot() CUPOOL_UNLOCKED {
    for (;; add_slots(further_slots)) {
      const mutex_lock lock{mutex_};
      if (spare_.empty()) continue;
      const launch_slot taken = spare_.back();
      spare_.pop_back();
      return taken;
    }
  }

  void put_back(launch_slot slot) noexcept {
    const mutex_lock lock{mutex_};
    spare_.push_back(slot);
  }

  std::uint64_t next_number() noexcept { return ++launches_; }

 private:
  struct alignas(64) result_row {
    launch_slot::result_words results;
    shared_word started;
  };
  struct follower {
    eager_stream stream;
    unsigned long long leader;
  };

  /// Enough for two streams whose launch queues are full.
  static constexpr std::size_t first_slots = 1280, further_slots = 64;
  static constexpr std::size_t rows_per_block = zone / sizeof(result_row);
  static constexpr std::size_t most_followers = 64;

  eager_stream add_stream() CUPOOL_UNLOCKED {
    const context_scope scope{context.handle};
    unique_stream made = make_urgent_stream();
    const eager_stream result{made.get(), identify_eager(made.get()).id};
    const mutex_lock lock{mutex_};
    streams_.push_back(std::move(made));
    return result;
  }

  void add_slots(std::size_t count) CUPOOL_UNLOCKED {
    const context_scope scope{context.handle};
    for (; count > 0; --count) {
      unique_event event = make_event();
      const mutex_lock lock{mutex_};
      const std::size_t row = events_.size() % rows_per_block;
      if (events_.size() == rows_.size() * rows_per_block) add_rows();
      if (spare_.capacity() <= events_.size()) spare_.reserve(2 * events_.size() + 1);
      events_.push_back(std::move(event));
      result_row& words = reinterpret_cast<result_row*>(rows_.back().span().base)[row];
      spare_.push_back({events_.back().get(), &words.started, &words.results});
    }
  }

  void add_rows() CUPOOL_REQUIRES(mutex_) {
    std::list<host_block> made;
    made.emplace_back(device_, zone).try_pin();
    if (!made.back().is_pinned()) unsupported("check memory", "the driver refuses to register host memory");
    rows_.splice(rows_.end(), made);
  }

  const int device_;
  eager_stream service_{};
  alignas(64) std::atomic<std::uint64_t> launches_{0};
  alignas(64) mutex mutex_;
  std::list<host_block> rows_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<unique_event> events_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<unique_stream> streams_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<launch_slot> spare_ CUPOOL_GUARDED_BY(mutex_);  ///< It has room for all.
  std::list<follower> followers_ CUPOOL_GUARDED_BY(mutex_);   ///< The last used comes last.
};

/// Thread-safe.
class device_kits {
 public:
  static constexpr const char* process_wide_name = "check kits";

  std::shared_ptr<device_kit> of(service_context& service) CUPOOL_UNLOCKED {
    const mutex_lock lock{mutex_};
    std::shared_ptr<device_kit>& known = kits_[service.device()];
    if (known && !known->context.destroyed()) return known;
    const relaxed_capture relaxed;
    const context_guard guard{service.context()};
    if (!all_devices_take_registered_memory())
      unsupported("check memory", "a GPU cannot use registered host memory");
    if (!kernel_) kernel_.emplace();
    auto made = std::make_shared<device_kit>(service.device(), *kernel_);
    made->stock_up();
    return known = std::move(made);
  }

  /// For tests.
  void clear() CUPOOL_UNLOCKED {
    const mutex_lock lock{mutex_};
    kits_.clear();
    kernel_.reset();
  }

 private:
  mutex mutex_;
  std::optional<sweep_kernel> kernel_ CUPOOL_GUARDED_BY(mutex_);
  std::map<int, std::shared_ptr<device_kit>> kits_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
