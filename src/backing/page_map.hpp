// Which physical page is mapped at which address. It knows nothing of streams: the cache says when an address
// is out of use.
#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <shared_mutex>

#include "../driver/host_memory.hpp"
#include "../driver/service_context.hpp"
#include "address_space.hpp"
#include "page.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What to map into a hole: any new ones that go below, the pages that are now at `moved` in that order,
/// the other new ones, and then those that are `given`.
struct page_order {
  std::vector<extent> moved;
  std::size_t new_bytes = 0;
  std::size_t page_size = zone;  ///< Of the new ones, but for the last.
  std::size_t new_bytes_below = 0;
  std::vector<shared_page> given{};

  [[nodiscard]] std::size_t bytes() const noexcept {
    std::size_t sum = new_bytes_below + new_bytes;
    for (const extent span : moved) sum += span.size;
    for (const shared_page& one : given) sum += one->size;
    return sum;
  }
};

/// Thread-safe. A page lasts until its last mapping is gone.
class page_map {
 public:
  address_space addresses;

  /// The device has `device_bytes` in all. `on_growth` runs before pages are created, with their size, and
  /// afterwards with zero. It can refuse them.
  page_map(
      service_context& service, std::size_t device_bytes, std::size_t range_size,
      std::function<bool(std::size_t)> on_growth = [](std::size_t) { return true; })
      : addresses{range_size},
        service_{service},
        device_bytes_{device_bytes},
        on_growth_{std::move(on_growth)},
        properties_{page_properties(service.device())},
        readers_{{service.device(), permission::granted}} {}
  page_map(const page_map&) = delete;
  page_map& operator=(const page_map&) = delete;
  ~page_map() = default;

  [[nodiscard]] std::size_t bytes() const noexcept { return bytes_ + shared_bytes_; }
  /// Of the pages from `create_shared`.
  [[nodiscard]] const std::atomic<std::size_t>& shared_bytes() const noexcept { return shared_bytes_; }
  /// Of the pages from `create_on_host`, which are no part of `bytes`.
  [[nodiscard]] std::size_t host_bytes() const noexcept { return host_bytes_; }
  [[nodiscard]] bool could_ever_hold(std::size_t bytes) const noexcept { return bytes <= device_bytes_; }

  /// Pages that were mapped or unmapped.
  [[nodiscard]] std::uint64_t calls() const noexcept { return calls_; }

  /// The fewest pages from the top of `span` that make `enough`, or else all that lie wholly in it.
  [[nodiscard]] extent whole_pages_in(extent span, std::size_t enough) const noexcept {
    const mutex_lock lock{table_mutex_};
    extent found;
    for (auto entry = std::make_reverse_iterator(table_.lower_bound(span.end()));
         entry != table_.rend() && entry->first >= span.base && found.size < enough; ++entry) {
      if (entry->first + entry->second.size() <= span.end())
        found = {entry->first, found.size + entry->second.size()};
    }
    return found;
  }

  /// The page that is mapped at `address`, or nothing. Never blocks.
  [[nodiscard]] extent page_at(std::uintptr_t address) const noexcept {
    const mutex_lock lock{table_mutex_};
    const auto above = table_.upper_bound(address);
    if (above == table_.begin()) return {};
    const extent below{std::prev(above)->first, std::prev(above)->second.size()};
    return address < below.end() ? below : extent{};
  }

  /// All that overlap `span`, from the lowest up. Empty if its start is not mapped. They are for another
  /// process, so it throws if any is asleep.
  [[nodiscard]] std::vector<placed_page> pages_under(extent span) const CUPOOL_UNLOCKED {
    const std::shared_lock steady{access_mutex_};
    const extent first = page_at(span.base);
    std::vector<placed_page> found;
    const mutex_lock lock{table_mutex_};
    for (auto entry = table_.find(first.base); entry != table_.end() && entry->first < span.end(); ++entry) {
      if (entry->second.slot->is_asleep) refuse("share memory that is asleep", "wake it first");
      found.push_back({{entry->first, entry->second.size()}, entry->second.slot->memory});
    }
    return found;
  }

  /// Gives the pages descriptors for other processes, if the device has such. Comes before the first page.
  void make_shareable() CUPOOL_UNLOCKED {
    CUPOOL_ASSERT(calls_ == 0);
    if (can_share_pages(service_.device()))
      properties_.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
  }
  [[nodiscard]] bool is_shareable() const noexcept { return properties_.requestedHandleTypes != 0; }

  /// Never blocks.
  [[nodiscard]] std::size_t count_pages_in(extent whole) const noexcept {
    const mutex_lock lock{table_mutex_};
    return static_cast<std::size_t>(std::distance(table_.find(whole.base), table_.lower_bound(whole.end())));
  }

  /// Fills the addresses from `base`, which the caller has claimed. Moved pages also stay where they were.
  /// False if the device has no room. Then, and if it throws, all is as before the claim.
  bool fill(std::uintptr_t base, const page_order& order) CUPOOL_UNLOCKED {
    const extent target{base, order.bytes()};
    std::uintptr_t next = base;
    const std::shared_lock lock{access_mutex_};
    const auto undo = [&] {
      if (next != target.end()) addresses.give_back({next, target.end() - next});
      unmap_each({base, next - base});
    };
    try {
      const context_scope scope{service_.context()};
      unmap_leftovers();
      const std::size_t added = order.new_bytes + order.new_bytes_below;
      if (added != 0) check_growth(added);
      const std::vector<shared_slot> pages = gather(order);
      if (added != 0) check_growth(0);
      attach(pages, next);
      return true;
    } catch (const cuda_error& error) {
      undo();
      if (error.code() != cudaErrorMemoryAllocation) throw;
      return false;  // Page tables need memory too.
    } catch (...) {
      undo();
      throw;
    }
  }

  /// A page for `replace`, which lasts while it is mapped or held.
  shared_slot create_shared() CUPOOL_UNLOCKED {
    const context_scope scope{service_.context()};
    shared_slot made = std::make_shared<page_slot>(std::make_shared<page>(properties_, zone, shared_bytes_));
    check_growth(0);
    return made;
  }

  // Pages for an order's `given`. These need a context.

  shared_page create_on_device(std::size_t bytes) CUPOOL_UNLOCKED {
    shared_page made = std::make_shared<page>(properties_, bytes, bytes_);
    check_growth(0);
    return made;
  }

  shared_page create_on_host(std::size_t bytes) CUPOOL_UNLOCKED {
    return std::make_shared<page>(host_page_properties(properties_), bytes, host_bytes_);
  }

  enum class replacement { done, refused, left_unmapped };

  /// Maps `pages` in place of the one page at `span`, which no work may use meanwhile. Its data is lost.
  replacement replace(extent span, const std::vector<shared_slot>& pages) CUPOOL_UNLOCKED {
    const std::shared_lock lock{access_mutex_};
    const context_scope scope{service_.context()};
    const std::vector<shared_slot> before = gather({{span}});
    if (!detach(span)) return replacement::refused;
    for (const std::vector<shared_slot>* wanted : {&pages, &before, &before}) {
      try {
        std::uintptr_t next = span.base;
        if (!detach(span) && !detach(span)) continue;
        attach(*wanted, next);
        return wanted == &pages ? replacement::done : replacement::refused;
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the old page goes back.
      }
    }
    detach(span);
    return replacement::left_unmapped;
  }

  /// The same with the pages that are mapped at `source`, where they also stay.
  replacement replace(extent span, extent source) CUPOOL_UNLOCKED {
    return replace(span, gather({{source}}));
  }

  /// No work may still use these addresses. What the driver refuses is tried again at later calls.
  void unmap(extent pages) noexcept CUPOOL_UNLOCKED {
    const std::shared_lock lock{access_mutex_};
    unmap_each(pages);
  }

  /// Says whether all that was given to `unmap` is gone.
  bool finish_unmapping() noexcept CUPOOL_UNLOCKED {
    const std::shared_lock lock{access_mutex_};
    return unmap_leftovers();
  }

  /// Covers present and future pages. If a grant fails, `device` may reach some of the present ones.
  void set_access_from(int device, permission wanted) CUPOOL_UNLOCKED {
    const std::unique_lock lock{access_mutex_};
    const context_scope scope{service_.context()};
    if (wanted == permission::denied) readers_.erase(device);
    std::vector<extent> mapped;
    {
      const mutex_lock reading{table_mutex_};
      for (const auto& [base, one] : table_) {
        if (one.is_mapped) mapped.push_back({base, one.size()});
      }
    }
    for (const extent span : mapped) set_page_access(span, device, wanted);
    if (wanted != permission::denied) readers_[device] = wanted;
  }

  [[nodiscard]] bool is_accessible_from(int device) CUPOOL_UNLOCKED {
    const std::shared_lock lock{access_mutex_};
    return readers_.count(device) != 0;
  }

 private:
  friend class page_exchange;

  struct mapping {
    shared_slot slot;
    bool is_mapped = true;  ///< If not, its page sleeps, and the addresses wait for it.

    [[nodiscard]] std::size_t size() const noexcept { return slot->size; }
  };

  using table = std::map<std::uintptr_t, mapping>;

  static bool try_unmap(std::uintptr_t base, const mapping& one) noexcept {
    return !one.is_mapped || try_unmap_page({base, one.size()});
  }

  void check_growth(std::size_t coming) const {
    if (!on_growth_(coming))
      throw cuda_error{cudaErrorMemoryAllocation, "cupool: the new pages exceed max_pool_size"};
  }

  std::vector<shared_slot> gather(const page_order& order) {
    // Finding that out page by page would take long, and starve other allocators meanwhile. But the driver's
    // pools give up their idle memory for a page, so one page of the whole size has the last word.
    constexpr std::size_t pages_worth_a_question = 8;
    if (order.new_bytes > pages_worth_a_question * order.page_size &&
        order.new_bytes > read_device_memory().free)
      release_page(create_page(properties_, order.new_bytes));

    std::vector<shared_slot> pages;
    const auto create = [&](std::size_t bytes) {
      for (std::size_t left = bytes; left != 0; left -= pages.back()->size)
        pages.push_back(std::make_shared<page_slot>(
            std::make_shared<page>(properties_, std::min(left, order.page_size), bytes_)));
    };
    create(order.new_bytes_below);
    for (const extent span : order.moved) {
      const mutex_lock lock{table_mutex_};
      for (auto entry = table_.find(span.base); entry != table_.end() && entry->first < span.end(); ++entry)
        pages.push_back(entry->second.slot);
    }
    create(order.new_bytes);
    for (const shared_page& one : order.given) pages.push_back(std::make_shared<page_slot>(one));
    return pages;
  }

  /// Maps them from `next`, which shows how far it got if it throws.
  void attach(const std::vector<shared_slot>& pages, std::uintptr_t& next) {
    const std::uintptr_t base = next;
    for (const shared_slot& one : pages) {
      if (one->is_asleep) refuse("allocate", "another thread has put the pool to sleep");
      table entry{{next, mapping{one}}};
      map_page({next, one->size}, one->memory->handle);
      next += one->size;
      ++calls_;
      const mutex_lock changing{table_mutex_};
      table_.merge(entry);
    }
    for (const auto& [device, allowed] : readers_) set_page_access({base, next - base}, device, allowed);
  }

  /// Unmaps all in `span` from the top down, and keeps the addresses claimed. Says whether none is left.
  bool detach(extent span) noexcept {
    mutex_lock lock{table_mutex_};
    for (auto above = table_.lower_bound(span.end());
         above != table_.begin() && std::prev(above)->first >= span.base;
         above = table_.lower_bound(span.end())) {
      table::node_type entry = table_.extract(std::prev(above));
      lock.unlock();
      if (try_unmap(entry.key(), entry.mapped())) entry = {};
      lock.lock();
      if (!entry.empty()) return table_.insert(std::move(entry)), false;
      ++calls_;
    }
    return true;
  }

  void unmap_each(extent pages) noexcept {
    {
      const mutex_lock lock{table_mutex_};
      for (auto entry = table_.lower_bound(pages.base); entry != table_.end() && entry->first < pages.end();)
        leftovers_.insert(table_.extract(entry++));
    }
    unmap_leftovers();
  }

  /// Says whether none is left.
  bool unmap_leftovers() noexcept {
    table taken;
    {
      const mutex_lock lock{table_mutex_};
      taken.swap(leftovers_);
    }
    if (taken.empty()) return true;
    try {
      const context_scope scope{service_.context()};
      for (auto next = taken.begin(); next != taken.end();) {
        const auto entry = next++;
        const extent span{entry->first, entry->second.size()};
        if (!try_unmap(entry->first, entry->second)) continue;
        ++calls_;
        taken.erase(entry);
        addresses.give_back(span);
      }
    } catch (...) {  // NOLINT(bugprone-empty-catch): they stay for the next try.
    }
    const mutex_lock lock{table_mutex_};
    leftovers_.merge(taken);
    return leftovers_.empty();
  }

  service_context& service_;
  const std::size_t device_bytes_;
  const std::function<bool(std::size_t)> on_growth_;
  CUmemAllocationProp properties_;
  std::atomic<std::size_t> bytes_{0};
  std::atomic<std::size_t> shared_bytes_{0};
  std::atomic<std::size_t> host_bytes_{0};
  std::atomic<std::uint64_t> calls_{0};
  /// Shared during the driver's calls, and held alone for a change of access, which no new page must miss,
  /// and for a `page_exchange`.
  mutable std::shared_mutex access_mutex_;
  std::map<int, permission> readers_;
  mutable mutex table_mutex_;
  table table_ CUPOOL_GUARDED_BY(table_mutex_);
  table leftovers_ CUPOOL_GUARDED_BY(table_mutex_);  ///< Out of use, but not yet unmapped.
};

}  // namespace detail
CUPOOL_END_NAMESPACE
