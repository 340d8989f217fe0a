// The pages that one receiver may have mapped. A grant lasts as long as its page, so each is exported and
// imported once, however many buffers lie on it and however long they are apart.
//
// It keeps neither the page nor its pool. The receiver's mapping keeps only the physical memory, until the
// grant is recalled.
//
// So a trim, exhaustion and `charge` recall the grants of released pages, and wait for the answers.
#pragma once

#include <list>
#include <map>
#include <memory>
#include <vector>

#include "page_descriptor.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

struct page_grant {
  const placed_page place;
  std::uint64_t id = 0;  ///< Zero until it is announced.
};

/// A grant is not recalled while a buffer has a copy of this.
using page_grants = std::vector<std::shared_ptr<page_grant>>;

/// The descriptors of one message. Needs a context, and no lock.
class page_batch {
 public:
  /// `wanted` fit one message.
  explicit page_batch(const page_grants& wanted) {
    for (const std::shared_ptr<page_grant>& grant : wanted) {
      const shared_page memory = grant->place.memory.lock();
      if (!memory) throw std::runtime_error{"its sender has freed it"};
      exported_.emplace_back(grant.get(), page_descriptor::of(*memory));
    }
  }

 private:
  friend class page_grant_table;

  std::vector<std::pair<page_grant*, std::shared_ptr<page_descriptor>>> exported_;
};

/// Not thread-safe.
class page_grant_table {
 public:
  page_grants open(const std::vector<placed_page>& pages) {
    page_grants found;
    found.reserve(pages.size());
    for (const placed_page& place : pages) {
      const auto known = open_.find(place.span.base);
      found.push_back(known != open_.end() && known->second->place == place ? known->second : replace(place));
    }
    return found;
  }

  /// The next message's worth.
  static page_grants unannounced(const page_grants& among) {
    page_grants found;
    for (auto next = among.begin(); next != among.end() && found.size() < most_pages_in_message; ++next) {
      if ((*next)->id == 0) found.push_back(*next);
    }
    return found;
  }

  /// Calls `send(records, descriptors)` for the pages that no other thread has announced meanwhile, if any.
  /// Both say whether those pages are out.
  template <class Send>
  bool announce(const page_batch& batch, Send send) {
    std::string records;
    attachments attached;
    std::uint64_t id = next_id_;
    for (const auto& [grant, descriptor] : batch.exported_) {
      if (grant->id != 0) continue;
      records += bytes_of(page_record{id++, grant->place.span.base, grant->place.span.size});
      attached.add(descriptor->get());
    }
    if (!records.empty() && !send(records, attached)) return false;
    for (const auto& [grant, descriptor] : batch.exported_) {
      if (grant->id == 0) grant->id = next_id_++;
    }
    return true;
  }

  /// Asks the receiver to unmap the pages that are gone or replaced. What does not fit the socket is asked
  /// for next time.
  void recall(const lifeline& line) {
    for (auto next = open_.begin(); next != open_.end();) {
      const auto entry = next++;
      if (entry->second->place.memory.expired()) outdate(entry);
    }
    for (auto next = outdated_.begin(); next != outdated_.end();) {
      const auto entry = next++;
      if (entry->use_count() != 1) continue;
      if (const std::uint64_t id = (*entry)->id; id != 0) {
        if (!line.say(message_type::unmap, id, deadline{std::chrono::milliseconds{0}})) return;
        if (unanswered_++ == 0) patience_ = deadline{answer_time};
      }
      outdated_.erase(entry);
    }
  }

  void confirm_unmapped() {
    expect(unanswered_ != 0, "it answers a request that was never made");
    --unanswered_;
    patience_ = deadline{answer_time};
  }

  /// A receiver that is stopped holds up one trim, and not all that follow.
  [[nodiscard]] bool awaits_answer() const noexcept { return unanswered_ != 0 && !patience_.passed(); }

 private:
  using table = std::map<std::uintptr_t, std::shared_ptr<page_grant>>;

  static constexpr std::chrono::seconds answer_time{1};

  void outdate(table::iterator entry) {
    outdated_.push_back(entry->second);
    open_.erase(entry);
  }

  std::shared_ptr<page_grant> replace(const placed_page& place) {
    for (auto above = open_.lower_bound(place.span.end());
         above != open_.begin() && std::prev(above)->second->place.span.end() > place.span.base;)
      outdate(std::prev(above));
    return open_.emplace(place.span.base, std::make_shared<page_grant>(page_grant{place})).first->second;
  }

  table open_;  ///< By address.
  std::list<std::shared_ptr<page_grant>> outdated_;
  std::uint64_t next_id_ = first_page_grant;
  std::size_t unanswered_ = 0;
  deadline patience_{answer_time};
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
