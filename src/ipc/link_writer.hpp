// Puts a link's messages on its channel: it numbers them, and sends the link's own descriptors with the
// first.
#pragma once

#include <algorithm>
#include <optional>
#include <thread>

#include "background.hpp"
#include "board.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

[[noreturn]] inline void throw_peer_closed() {
  throw error{errc::peer_closed, "the peer has closed the channel, or is gone"};
}

/// Waits for what nothing announces: first by yielding, then by sleeping ever longer.
class backoff {
 public:
  void pause() noexcept {
    const auto waited = deadline::clock::now() - start_;
    if (waited < std::chrono::milliseconds{2}) return std::this_thread::yield();
    std::this_thread::sleep_for(
        std::min<deadline::clock::duration>(waited / 16, std::chrono::milliseconds{2}));
  }

 private:
  deadline::clock::time_point start_ = deadline::clock::now();
};

/// Calls `send` until it says that there was.
template <class Send>
void when_there_is_room(int socket, const deadline& until, Send send) {
  // A socket with room still refuses descriptors while too many are under way.
  for (backoff wait; !send(); wait.pause()) {
    if (until.passed() || !wait_for(socket, POLLOUT, until))
      throw error{errc::timed_out, "the channel stayed full: the peer is not receiving"};
  }
}

/// Not thread-safe.
class link_writer {
 public:
  explicit link_writer(unique_fd far_end) : far_end_{std::in_place, std::move(far_end)} {}

  /// Until the first message is out.
  [[nodiscard]] int board_file() const noexcept { return board_file_.get(); }
  [[nodiscard]] std::uint64_t sent() const noexcept { return sent_; }

  /// If no message has taken the receiver's end of the lifeline along, that then hangs up.
  void close() noexcept { far_end_.reset(); }

  /// False if the socket is full, or has too many pages. The header has its type, and its flags apart from
  /// the link's. The writer is not closed.
  template <class Message>
  bool write(int socket, Message message, std::string_view rest, const attachments& own) {
    if (message.header.type == message_type::pages && !has_room_for_pages(socket, own.count)) return false;
    attachments attached;
    if (sent_ == 0) {
      message.header.flags |= opens_link;
      attached.add(far_end_->fd());
      attached.add(board_file_.get());
    }
    for (std::size_t i = 0; i < own.count; ++i) attached.add(own.fds[i]);
    message.header = make_header(message.header.type, sizeof message + rest.size(), message.header.flags);
    message.sequence = sent_;
    const transfer result = try_send(socket, bytes_of(message), rest, attached);
    if (result == transfer::closed) throw_peer_closed();
    if (result == transfer::would_block) return false;
    // From here on the far end lives in the socket's queue, so it hangs up even if nobody ever receives it.
    far_end_.reset();
    board_file_.reset();
    ++sent_;
    if (message.header.type == message_type::pages) unread_pages_ += own.count;
    return true;
  }

 private:
  /// A slow receiver must leave the user's other processes some descriptors to send.
  bool has_room_for_pages(int socket, std::size_t count) noexcept {
    if (is_drained(socket)) unread_pages_ = 0;
    return unread_pages_ == 0 || unread_pages_ + count <= open_file_limit() / 2;
  }

  std::optional<lifeline> far_end_;
  unique_fd board_file_ = board::create_file();
  std::uint64_t sent_ = 0;
  std::size_t unread_pages_ = 0;  ///< At most.
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
