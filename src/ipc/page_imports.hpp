// The pages that one link has been granted, and the buffers that lie on them. A page stays mapped until its
// grant has ended and its last buffer is released.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <set>
#include <vector>

#include "board.hpp"
#include "imported_page.hpp"
#include "imports.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

/// Not thread-safe. The first call that adds or maps needs a context.
class page_imports {
 public:
  explicit page_imports(const board& signals) noexcept : board_{signals} {}

  /// Each replaces what the sender had at its addresses.
  void add(const decoded_pages& arrived, unique_fd* descriptors) {
    if (!service_) service_.emplace(current_device());
    const driver_scope scope{*service_};
    forget_released();
    for (const page_record& record : arrived.pages) {
      expect(record.grant > newest_grant_, "it opens a grant twice");
      newest_grant_ = record.grant;
      unique_fd descriptor = std::move(*descriptors++);
      end_grants_in(record.span());
      if (ended_early_.erase(record.grant) != 0) continue;
      const auto page = std::make_shared<imported_page>(record, std::move(descriptor));
      addresses_[record.grant] = record.address;
      granted_[record.address] = page;
      try {
        page->import();
      } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch): its buffer tries again, and tells.
      }
    }
  }

  /// The request can overtake the message that opens the grant.
  void end_grant(std::uint64_t id) {
    if (id > newest_grant_) ended_early_.insert(id);
    if (!service_) return;
    clean_up_in(*service_, [&] {
      forget_released();
      if (const auto found = addresses_.find(id); found != addresses_.end())
        end_grants_in({found->second, 1});
    });
  }

  /// For when no more buffers will come. It leaves the pages of those that are not released.
  void end_all_grants() noexcept {
    if (!service_) return;
    clean_up_in(*service_, [&] {
      granted_.clear();
      addresses_.clear();
      forget_released();
    });
  }

  /// Notes which pages a buffer lies on, before a later message can replace them.
  void begin_use(const buffer_message& message) {
    use made{message.ticket, {message.block.offset, message.block.size}, {}, nullptr};
    for (std::uintptr_t at = made.span.base; at < made.span.end();
         at = made.pages.back()->record.span().end()) {
      const auto above = granted_.upper_bound(at);
      expect(above != granted_.begin() && at < std::prev(above)->second->record.span().end(),
             "it lies on pages that were not granted");
      made.pages.push_back(std::prev(above)->second);
    }
    const driver_scope scope{*service_};
    uses_[message.slot] = std::move(made);
  }

  /// Gives the buffer's address. No device reaches new mappings yet.
  void* map(std::uint32_t slot) {
    const driver_scope scope{*service_};
    use& wanted = use_in(slot);
    const std::shared_ptr<page_window> window = window_for(wanted);
    for (const std::shared_ptr<imported_page>& page : wanted.pages) page->map_in(window);
    wanted.window = window;
    return reinterpret_cast<void*>(window->ours(wanted.span).base);
  }

  /// For a buffer that is mapped, and whose memory is on `owner`.
  void enable_access_from(std::uint32_t slot, int device, int owner) {
    const driver_scope scope{*service_};
    if (device != owner) {
      const std::string action = "enable access from device " + std::to_string(device);
      require_device(device, action);
      require_reachable_from(device, memory_kind::device, location::device(owner), action);
    }
    const use& wanted = use_in(slot);
    const auto is_open = [&](const auto& page) { return page->readers_in(wanted.window).count(device) != 0; };
    const auto end = wanted.pages.end();
    for (auto first = wanted.pages.begin(); (first = std::find_if_not(first, end, is_open)) != end;) {
      const auto last = std::find_if(first, end, is_open);
      const std::uintptr_t base = (*first)->record.address;
      set_page_access(wanted.window->ours({base, (*std::prev(last))->record.span().end() - base}), device,
                      permission::granted);
      for (; first != last; ++first) (*first)->readers_in(wanted.window).insert(device);
    }
  }

 private:
  struct use {
    std::uint32_t ticket;
    extent span;
    std::vector<std::shared_ptr<imported_page>> pages;
    std::shared_ptr<page_window> window;
  };

  use& use_in(std::uint32_t slot) {
    const auto found = uses_.find(slot);
    expect(found != uses_.end(), "its sender has taken it back");
    return found->second;
  }

  void forget_released() noexcept {
    for (auto entry = uses_.begin(); entry != uses_.end();) {
      const bool is_over = board_.has_reached(stage::released, entry->first, entry->second.ticket);
      entry = is_over ? uses_.erase(entry) : std::next(entry);
    }
  }

  void end_grants_in(extent span) noexcept {
    for (auto above = granted_.lower_bound(span.end());
         above != granted_.begin() && std::prev(above)->second->record.span().end() > span.base;) {
      addresses_.erase(std::prev(above)->second->record.grant);
      granted_.erase(std::prev(above));
    }
  }

  /// A page that was replaced while a buffer still had it can be in the way.
  std::shared_ptr<page_window> window_for(const use& wanted) {
    windows_.erase(
        std::remove_if(windows_.begin(), windows_.end(), [](const auto& one) { return one.expired(); }),
        windows_.end());
    for (const std::weak_ptr<page_window>& known : windows_) {
      std::shared_ptr<page_window> window = known.lock();
      if (std::all_of(wanted.pages.begin(), wanted.pages.end(),
                      [&](const auto& page) { return page->fits(window); }))
        return window;
    }
    const std::uintptr_t base = wanted.pages.front()->record.address;
    auto made = std::make_shared<page_window>(extent{base, wanted.pages.back()->record.span().end() - base});
    windows_.push_back(made);
    return made;
  }

  const board& board_;
  std::optional<service_context> service_;
  std::map<std::uintptr_t, std::shared_ptr<imported_page>> granted_;  ///< By the sender's address.
  std::map<std::uint64_t, std::uintptr_t> addresses_;                 ///< Of those, by grant.
  std::uint64_t newest_grant_ = 0;
  std::set<std::uint64_t> ended_early_;
  std::map<std::uint32_t, use> uses_;  ///< By slot.
  std::vector<std::weak_ptr<page_window>> windows_;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
