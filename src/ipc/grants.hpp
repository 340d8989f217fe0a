// The segments that one receiver may have mapped. A grant outlasts the buffers in it, so that a stream of
// buffers costs one export and one import a segment. Its segment is reused as usual meanwhile, but cannot go
// back to the driver.
#pragma once

#include <list>
#include <map>
#include <memory>

#include "background.hpp"
#include "exports.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

class grant {
 public:
  /// Shared by the grants of one pool.
  struct exported_pool {
    pool_access access;
    pool_record record;
    unique_fd descriptor;
  };

  grant(std::uint64_t number, std::shared_ptr<const exported_pool> from, const lent_block& block)
      : id{number}, pool{std::move(from)}, whole{block.export_segment()}, first_loan_{block.terms()} {
    pool->access.begin_export(first_loan_);
  }
  grant(const grant&) = delete;
  grant& operator=(const grant&) = delete;
  ~grant() { pool->access.end_export(first_loan_); }

  /// Whether the segment has one block and then goes back to the driver.
  bool is_single_use() const noexcept { return first_loan_.uncached; }

  void add_loan() noexcept {
    ++loans;
    idle_ticks = 0;
  }

  const std::uint64_t id;
  const std::shared_ptr<const exported_pool> pool;
  const block_record whole;
  bool announced = false;
  std::size_t loans = 0;
  unsigned idle_ticks = 0;

 private:
  const loan first_loan_;
};

/// Not thread-safe. A grant lets go of its segment as it leaves the table, since a trim waits no longer than
/// that. Its share in the pool is handed out: the last one ends the pool, which must not happen under a lock.
class grant_table {
 public:
  using key = std::pair<std::uint64_t, std::uint64_t>;
  using ended = std::list<std::shared_ptr<const grant::exported_pool>>;

  /// When to take back a grant that has no loans.
  enum class urgency { miss, timer, now };

  grant* find(const pool_access& pool, const lent_block& block) const {
    const auto found = open_.find({pool.id(), block.terms().segment_id});
    return found != open_.end() ? found->second.get() : nullptr;
  }

  /// Tells the pool about `owner`, unless it knows. That comes before any grant, also of pages.
  void introduce(const pool_access& pool, std::weak_ptr<reclaimer> owner) {
    if (pools_.count(pool.id()) != 0) return;
    for (auto entry = pools_.begin(); entry != pools_.end();) {
      entry = entry->second.lifetime.expired() ? pools_.erase(entry) : std::next(entry);
    }
    pool.add_reclaimer(std::move(owner));
    pools_[pool.id()].lifetime = pool.lifetime();
  }

  grant& open(const pool_access& pool, const lent_block& block) {
    known_pool& known = pools_[pool.id()];
    std::shared_ptr<const grant::exported_pool> exported = known.exported.lock();
    if (!exported) {
      known.exported = exported = std::make_shared<grant::exported_pool>(grant::exported_pool{
          pool, describe(pool, handle_kind::descriptor), export_pool_descriptor(pool.get())});
    }
    auto fresh = std::make_unique<grant>(++last_id_, std::move(exported), block);
    return *open_.emplace(key{pool.id(), block.terms().segment_id}, std::move(fresh)).first->second;
  }

  /// Asks the receiver to unmap. What does not fit the socket is asked for next time.
  void recall(const lifeline& line, urgency when, ended& into) {
    for (auto entry = open_.begin(); entry != open_.end();) {
      grant& item = *entry->second;
      item.idle_ticks = item.loans != 0 ? 0 : item.idle_ticks + (when == urgency::timer ? 1 : 0);
      if (item.loans != 0 || !(when == urgency::now || item.is_single_use() || item.idle_ticks > patience)) {
        ++entry;
        continue;
      }
      if (!item.announced) {
        into.push_back(item.pool);
      } else if (line.say(message_type::unmap, item.id, deadline{std::chrono::milliseconds{0}})) {
        recalled_[item.id] = std::move(entry->second);
      } else {
        return;
      }
      entry = open_.erase(entry);
    }
  }

  void confirm_unmapped(std::uint64_t id, ended& into) {
    const auto found = recalled_.find(id);
    expect(found != recalled_.end(), "it answers a request that was never made");
    into.push_back(found->second->pool);
    recalled_.erase(found);
  }

  bool awaits_answer() const noexcept { return !recalled_.empty(); }

  /// For when the receiver has nothing mapped any more.
  void end_all(ended& into) {
    for (auto& entry : open_) into.push_back(entry.second->pool);
    for (auto& entry : recalled_) into.push_back(entry.second->pool);
    open_.clear();
    recalled_.clear();
  }

 private:
  static constexpr unsigned patience = std::chrono::seconds{1} / tick;

  struct known_pool {
    std::weak_ptr<const void> lifetime;
    std::weak_ptr<const grant::exported_pool> exported;
  };

  std::map<std::uint64_t, known_pool> pools_;
  std::map<key, std::unique_ptr<grant>> open_;  ///< By pool and segment.
  std::map<std::uint64_t, std::unique_ptr<grant>> recalled_;
  std::uint64_t last_id_ = 0;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
