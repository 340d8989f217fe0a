// The process's scopes, by the tag that their blocks carry. A scope lasts while it has a handle or a live
// block, so a leak still has its name.
#pragma once

#include <array>
#include <cupool/detail/base/process.hpp>
#include <new>

#include "../base/mutex.hpp"
#include "scope.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. Only `open` can block. A record never moves, and is reused but not destroyed.
class scope_table {
 public:
  static constexpr const char* process_wide_name = "scopes";

  /// For a tag that is in use.
  CUPOOL_INLINE static scope& find(block_tag tag) noexcept {
    return process().scopes.load(std::memory_order_relaxed)->at(tag).books;
  }

  static scope& open(scope* parent, std::string_view name, std::size_t limit) {
    auto& table = process_wide<scope_table>();
    if (process().scopes == nullptr) process().scopes = &table;
    const block_tag tag = table.take_spare();
    try {
      table.at(tag).books.open(tag, parent, name, limit);
    } catch (...) {
      table.shelve(tag);
      throw;
    }
    return table.at(tag).books;
  }

  /// For one that has ended. Its ancestors may end with it.
  static void close(scope& ended) noexcept {
    for (scope* next = &ended; next != nullptr;) {
      scope* const parent = next->parent();
      process().scopes.load(std::memory_order_relaxed)->shelve(next->tag());
      next = parent != nullptr && parent->drop_handle() ? parent : nullptr;
    }
  }

  /// How many records it has made.
  [[nodiscard]] std::size_t size() const {
    const mutex_lock lock{growing_};
    return made_;
  }

 private:
  struct record {
    scope books;
    block_tag next_spare = block_tag::none;
    unsigned seat = 0;  ///< It goes back there, so that a thread which only ends scopes hoards none.
  };

  struct alignas(64) shelf {
    spin_lock lock;
    block_tag first = block_tag::none;
  };

  /// Chunk `n` has the tags from 2 to the `n`th on.
  static unsigned chunk_of(std::uint32_t number) noexcept {
    return 31U - static_cast<unsigned>(__builtin_clz(number));
  }

  CUPOOL_INLINE record& at(block_tag tag) const noexcept {
    const auto number = static_cast<std::uint32_t>(tag);
    const unsigned chunk = chunk_of(number);
    return chunks_[chunk].load(std::memory_order_relaxed)[number - (1U << chunk)];
  }

  block_tag take_spare() {
    const unsigned seat = own_seat();
    {
      shelf& own = shelves_[seat];
      const std::lock_guard lock{own.lock};
      if (own.first != block_tag::none) return std::exchange(own.first, at(own.first).next_spare);
    }
    const mutex_lock lock{growing_};
    if (made_ == UINT32_MAX) throw std::bad_alloc{};
    const std::uint32_t number = made_ + 1;
    if ((number & made_) == 0) chunks_[chunk_of(number)] = new record[number];
    at(block_tag{number}).seat = seat;
    return block_tag{made_ = number};
  }

  void shelve(block_tag tag) noexcept {
    record& spare = at(tag);
    shelf& home = shelves_[spare.seat];
    const std::lock_guard lock{home.lock};
    spare.next_spare = std::exchange(home.first, tag);
  }

  std::array<std::atomic<record*>, 32> chunks_{};
  std::array<shelf, all_seats> shelves_;
  mutable mutex growing_;
  std::uint32_t made_ CUPOOL_GUARDED_BY(growing_) = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
