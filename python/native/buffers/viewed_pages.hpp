// The pages of a standing offer, in the process that has claimed it.
#pragma once

#include <set>
#include <src/ipc/import_link.hpp>

#include "local_sockets.hpp"

namespace cupool::python {

/// They stay mapped after its end, for the next claim, but the sender can then take them back.
class viewed_pages {
 public:
  /// Takes on the duty to release an admitted buffer.
  viewed_pages(std::shared_ptr<sockets::import_link> link, sockets::claim place) noexcept
      : link_{std::move(link)}, place_{place} {}
  viewed_pages(const viewed_pages&) = delete;
  viewed_pages& operator=(const viewed_pages&) = delete;

  /// Nothing says which streams have used them, and unmapping waits for nothing.
  ~viewed_pages() {
    if (!detail::driver_usable()) return;
    try {
      for (CUcontext user :
           detail::active_primary_contexts([&](int other) { return readers_.count(other) != 0; })) {
        const detail::context_scope scope{user};
        detail::synchronize_context();
      }
      link_->release_now(place_);
    } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch): work may still use them, so they stay.
    }
  }

  /// For the current device, and for all others that the driver allows.
  void map(const sockets::buffer_message& message) {
    sockets::expect(sockets::is_on_pages(message), "a standing offer is not on pages");
    const int user = detail::current_device(), owner = find_owner(message.pool).value_or(user);
    data_ = link_->map_pages(place_, owner);
    link_->open_pages_to(user, place_, owner);
    readers_ = {owner, user};
    // PyTorch's own allocator does not say when it enables peer access, which would cover its own imports.
    for (int peer = detail::device_count(); peer-- > 0;) {
      try {
        if (readers_.count(peer) != 0 || !detail::can_access_peer(peer, owner)) continue;
        link_->open_pages_to(peer, place_, owner);
        readers_.insert(peer);
      } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch): that GPU may never be used.
      }
    }
  }

  [[nodiscard]] void* data() const noexcept { return data_; }

 private:
  /// Empty if this process cannot see it. The driver then decides whether another GPU may have its pages.
  static std::optional<int> find_owner(const sockets::pool_record& pool) try {
    return sockets::find_device(pool);
  } catch (const ipc::error&) {
    return std::nullopt;
  }

  const std::shared_ptr<sockets::import_link> link_;
  const sockets::claim place_;
  void* data_ = nullptr;
  std::set<int> readers_;
};

}  // namespace cupool::python
