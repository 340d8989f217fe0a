// An intrusive list, for the paths that must not allocate.
#pragma once

#include <cstddef>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/assert.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

template <class T>
struct list_link {
  T* previous = nullptr;
  T* next = nullptr;
  bool linked = false;
};

template <class T, list_link<T> T::* Link>
class list {
 public:
  /// Reads ahead, so a loop may remove the item that it is at.
  class iterator {
   public:
    explicit iterator(T* item) noexcept
        : item_{item}, next_{item != nullptr ? (item->*Link).next : nullptr} {}
    T& operator*() const noexcept { return *item_; }
    iterator& operator++() noexcept { return *this = iterator{next_}; }
    bool operator!=(const iterator& other) const noexcept { return item_ != other.item_; }

   private:
    T* item_;
    T* next_;
  };

  [[nodiscard]] iterator begin() const noexcept { return iterator{first_}; }
  [[nodiscard]] iterator end() const noexcept { return iterator{nullptr}; }
  [[nodiscard]] T& front() const noexcept {
    CUPOOL_ASSERT(!empty());
    return *first_;
  }
  [[nodiscard]] std::size_t size() const noexcept { return size_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }

  /// Adds `item`, or moves it to the back.
  void push_back(T& item) noexcept {
    remove(item);
    item.*Link = {last_, nullptr, true};
    (last_ != nullptr ? (last_->*Link).next : first_) = &item;
    last_ = &item;
    ++size_;
  }

  /// Does nothing if `item` is in no list.
  void remove(T& item) noexcept {
    list_link<T>& link = item.*Link;
    if (!link.linked) return;
    CUPOOL_ASSERT(link.previous != nullptr || first_ == &item);  // It is in this list, not in another.
    (link.previous != nullptr ? (link.previous->*Link).next : first_) = link.next;
    (link.next != nullptr ? (link.next->*Link).previous : last_) = link.previous;
    link.linked = false;
    --size_;
  }

 private:
  T* first_ = nullptr;
  T* last_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
