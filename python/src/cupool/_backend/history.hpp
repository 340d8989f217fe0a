// PyTorch's recorded history of allocations, and the trackers that follow them as they happen.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "conversions.hpp"

namespace cupool::python {

/// What a thread has asked to be written into its entries.
struct thread_notes {
  std::string user_metadata;
  std::vector<std::string> compile_contexts;

  /// Tensors are freed after a thread's other variables have ended, so its end leaves a null behind.
  static thread_notes* own() {
    thread_local bool ended = false;
    struct holder {
      thread_notes notes;
      ~holder() { ended = true; }
    };
    if (ended) return nullptr;
    thread_local holder kept;
    return &kept.notes;
  }
};

/// Thread-safe. Its lock is the last of all.
class history final : public listener {
 public:
  using entry = theirs::TraceEntry;
  using annotation = c10::CachingDeviceAllocator::AnnotationEntry;
  using detail = theirs::RecordContext;

  /// While this lives, the segments that its thread adds or removes are recorded with that stack.
  class cause {
   public:
    explicit cause(const call_site& site) noexcept : is_set_{site != nullptr} {
      if (is_set_) outer_ = std::exchange(present(), &site);
    }
    cause(const cause&) = delete;
    cause& operator=(const cause&) = delete;
    ~cause() {
      if (is_set_) present() = outer_;
    }

    static const call_site*& present() noexcept {
      thread_local const call_site* site = nullptr;
      return site;
    }

   private:
    const bool is_set_;
    const call_site* outer_ = nullptr;
  };

  [[nodiscard]] bool is_on() const noexcept { return on_; }
  /// Null unless anyone wants to hear of events.
  [[nodiscard]] listener* if_wanted() noexcept { return on_ || has_trackers_ ? this : nullptr; }

  void configure(bool on, theirs::CreateContextFn gather, std::size_t most_entries, detail when, bool clear,
                 const std::vector<std::string>& skipped) {
    TORCH_CHECK(when == detail::NEVER || gather != nullptr, "cupool: recording stacks needs a recorder");
    std::set<entry::Action> actions;
    for (const std::string& name : skipped)
      actions.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    const std::lock_guard lock{mutex_};
    if (!clock_) clock_.emplace();
    on_ = on;
    if (gather != nullptr) gather_ = gather;
    when_ = on ? when : detail::NEVER;
    most_entries_ = std::max<std::size_t>(most_entries, 1);
    skipped_ = std::move(actions);
    if (on && !clear) return;
    entries_.clear();
    annotations_.clear();
  }

  void add_tracker(theirs::AllocatorTraceTracker tracker) {
    const std::lock_guard lock{mutex_};
    auto longer = std::make_shared<std::vector<theirs::AllocatorTraceTracker>>(*trackers_);
    longer->push_back(std::move(tracker));
    trackers_ = std::move(longer);
    has_trackers_ = true;
  }

  /// The caller's stack, if stacks are recorded in that much detail. It takes the GIL, so no lock may be
  /// held.
  [[nodiscard]] call_site site(detail needed) const { return when_ >= needed ? gather_.load()() : nullptr; }

  void hear(int device, const event& heard) noexcept override try {
    if (heard.what == event::kind::snapshot && copy_at_snapshot() != nullptr)
      copy_to(*copy_at_snapshot(), device);
    const bool is_of_segment =
        heard.what == event::kind::segment_added || heard.what == event::kind::segment_removed;
    const call_site* const site = is_of_segment ? cause::present() : nullptr;
    record(action_of(heard), device, heard.address, heard.size, heard.label,
           site != nullptr ? *site : heard.site);
  } catch (const std::exception& error) {
    TORCH_WARN("cupool: a tracker of allocations has failed: ", error.what());
  }

  void record(entry::Action action, int device, std::uintptr_t address, std::size_t size,
              const segment_label& label, const call_site& site, const std::string* metadata = nullptr) {
    const thread_notes* const notes = thread_notes::own();
    entry made{action,
               static_cast<c10::DeviceIndex>(device),
               address,
               size,
               label.stream,
               label.pool,
               c10::getApproximateTime(),
               when_ >= detail::ALLOC ? convert(site) : nullptr,
               notes != nullptr && !notes->compile_contexts.empty() ? notes->compile_contexts.back() : "N/A",
               metadata != nullptr ? *metadata
               : notes != nullptr  ? notes->user_metadata
                                   : ""};
    std::unique_lock lock{mutex_};
    const auto trackers = trackers_;
    if (on_ && skipped_.count(action) == 0) append(entries_[device], made);
    lock.unlock();
    for (const theirs::AllocatorTraceTracker& tracker : *trackers) tracker(made);
  }

  void annotate(annotation added) {
    const std::lock_guard lock{mutex_};
    if (on_) append(annotations_, std::move(added));
  }

  /// Takes a snapshot, and the entries that lead up to just that state.
  std::vector<segment_report> snapshot(memory_books& books, pool_id only, std::vector<entry>* entries) {
    copy_at_snapshot() = entries;
    const auto forget = [](history*) { copy_at_snapshot() = nullptr; };
    const std::unique_ptr<history, decltype(forget)> at_return{this, forget};
    return books.snapshot(only);
  }

  std::vector<annotation> annotations() {
    std::vector<annotation> result;
    const std::lock_guard lock{mutex_};
    copy_with_times(annotations_, result);
    return result;
  }

 private:
  static std::vector<entry>*& copy_at_snapshot() noexcept {
    thread_local std::vector<entry>* target = nullptr;
    return target;
  }

  void copy_to(std::vector<entry>& to, int device) {
    const std::lock_guard lock{mutex_};
    copy_with_times(entries_[device], to);
  }

  template <class Item>
  void append(std::deque<Item>& to, Item added) const {
    to.push_back(std::move(added));
    while (to.size() > most_entries_) to.pop_front();
  }

  /// In microseconds since 1970.
  template <class Item>
  void copy_with_times(const std::deque<Item>& from, std::vector<Item>& to) {
    if (from.empty()) return;
    const auto to_nanoseconds = clock_->makeConverter();
    for (const Item& item : from)
      to.emplace_back(item).time_.t_ = to_nanoseconds(item.time_.approx_t_) / 1000;
  }

  std::atomic<bool> on_{false}, has_trackers_{false};
  std::atomic<detail> when_{detail::NEVER};
  std::atomic<theirs::CreateContextFn> gather_{nullptr};
  std::mutex mutex_;
  std::size_t most_entries_ = 1;
  std::set<entry::Action> skipped_;
  std::map<int, std::deque<entry>> entries_;
  std::deque<annotation> annotations_;
  std::optional<c10::ApproximateClockToUnixTimeConverter> clock_;
  /// Replaced whole, since a tracker runs without the lock: NCCL's can wait for other ranks.
  std::shared_ptr<const std::vector<theirs::AllocatorTraceTracker>> trackers_ =
      std::make_shared<std::vector<theirs::AllocatorTraceTracker>>();
};

/// What the two allocators share. It is never destroyed: tensors are freed until the process ends.
struct backend {
  engine& memory;
  history of_devices{}, of_pinned{};
  std::mutex mutex{};

  void update_listeners() {
    const std::lock_guard lock{mutex};
    memory.set_listeners(of_devices.if_wanted(), of_pinned.if_wanted());
  }
};

}  // namespace cupool::python
