// Descriptors, deadlines, and messages on a Unix SOCK_SEQPACKET socket. Every descriptor made or received
// here is close-on-exec from its first moment.
#pragma once

#include <cupool/detail/base/descriptor.hpp>
#include <cupool/ipc/error.hpp>

#include <linux/sockios.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <climits>
#include <cstring>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

#include "wire.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

[[noreturn]] inline void throw_errno(const std::string& action, int number = errno) {
  throw error{errc::system, "cannot " + action + ": " + std::generic_category().message(number)};
}

class deadline {
 public:
  using clock = std::chrono::steady_clock;

  /// A negative time-out counts as zero, and one of over a century as none.
  explicit deadline(std::chrono::milliseconds timeout) noexcept
      : end_{timeout > std::chrono::hours{1'000'000}
                 ? clock::time_point::max()
                 : clock::now() + std::max(timeout, std::chrono::milliseconds{0})} {}

  bool passed() const noexcept { return clock::now() >= end_; }

  int remaining_ms() const noexcept {
    const auto left = std::chrono::ceil<std::chrono::milliseconds>(end_ - clock::now()).count();
    return static_cast<int>(std::clamp<long long>(left, 0, INT_MAX));
  }

 private:
  clock::time_point end_;
};

/// Whether `fd` showed one of `events`, an error or a hang-up in time. Signals do not end the wait.
inline bool wait_for(int fd, short events, const deadline& until) noexcept {
  pollfd watched{fd, events, 0};
  do {
    if (::poll(&watched, 1, until.remaining_ms()) > 0) return true;
  } while (!until.passed());
  return false;
}

/// Whether the peer will send nothing more. What it sent before may still be unread.
inline bool hung_up(int socket) noexcept {
  return wait_for(socket, POLLRDHUP, deadline{std::chrono::milliseconds{0}});
}

inline std::pair<unique_fd, unique_fd> make_socket_pair() {
  int ends[2];
  if (::socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0) throw_errno("create a socket pair");
  return {unique_fd{ends[0]}, unique_fd{ends[1]}};
}

inline bool is_packet_socket(int fd) noexcept {
  const auto has = [fd](int option, int expected) {
    int value = 0;
    socklen_t size = sizeof value;
    return ::getsockopt(fd, SOL_SOCKET, option, &value, &size) == 0 && value == expected;
  };
  return has(SO_DOMAIN, AF_UNIX) && has(SO_TYPE, SOCK_SEQPACKET);
}

/// Whether the peer has read all that was sent, or has gone.
inline bool is_drained(int socket) noexcept {
  int queued = 0;
  return ::ioctl(socket, SIOCOUTQ, &queued) != 0 || queued == 0;
}

/// It also bounds the descriptors that all of an ordinary user's processes have under way.
inline std::size_t open_file_limit() noexcept {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return limit.rlim_cur;
}

enum class transfer { done, would_block, closed };

/// One more than any message has, so that a surplus is seen.
inline constexpr std::size_t descriptor_capacity = most_pages_in_message + 3;

/// Descriptors to send; they stay the caller's.
struct attachments {
  std::array<int, descriptor_capacity> fds{};
  std::size_t count = 0;

  void add(int fd) { fds.at(count++) = fd; }
};

/// Sends `head` and `tail` as one message, whole or not at all. Never blocks, never raises SIGPIPE.
inline transfer try_send(int socket, std::string_view head, std::string_view tail = {},
                         const attachments& attached = {}) {
  iovec parts[2] = {{const_cast<char*>(head.data()), head.size()},
                    {const_cast<char*>(tail.data()), tail.size()}};
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof attached.fds)] = {};
  msghdr message{};
  message.msg_iov = parts;
  message.msg_iovlen = tail.empty() ? 1 : 2;
  if (attached.count != 0) {
    const std::size_t size = attached.count * sizeof(int);
    message.msg_control = control;
    message.msg_controllen = CMSG_SPACE(size);
    cmsghdr* rights = CMSG_FIRSTHDR(&message);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(size);
    std::memcpy(CMSG_DATA(rights), attached.fds.data(), size);
  }
  if (::sendmsg(socket, &message, MSG_DONTWAIT | MSG_NOSIGNAL) >= 0) return transfer::done;
  // The last says that the user has as many descriptors under way as a process may have open.
  if (errno == EAGAIN || errno == EINTR || errno == ETOOMANYREFS) return transfer::would_block;
  if (errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN) return transfer::closed;
  throw_errno("send a message");
}

/// One received message, which owns its descriptors until they are moved out.
struct packet {
  std::array<char, message_limit + 1> storage;  // the extra byte shows an overlong message
  std::size_t size = 0;
  std::array<unique_fd, descriptor_capacity> fds;
  std::size_t fd_count = 0;

  std::string_view bytes() const noexcept { return {storage.data(), size}; }
};

/// Never blocks. Reports `closed` only after every message has been read.
inline transfer try_receive(int socket, packet& into) {
  iovec part{into.storage.data(), into.storage.size()};
  alignas(cmsghdr) char control[CMSG_SPACE(descriptor_capacity * sizeof(int))];
  msghdr message{};
  message.msg_iov = &part;
  message.msg_iovlen = 1;
  message.msg_control = control;
  message.msg_controllen = sizeof control;

  ssize_t size = ::recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  // A peer that left our messages unread causes one ECONNRESET, ahead of the messages that it sent.
  if (size < 0 && errno == ECONNRESET) size = ::recvmsg(socket, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (size < 0) {
    if (errno == EAGAIN || errno == EINTR) return transfer::would_block;
    if (errno == ECONNRESET || errno == ENOTCONN) return transfer::closed;
    throw_errno("receive a message");
  }

  into.size = static_cast<std::size_t>(size);
  into.fds = {};
  into.fd_count = 0;
  for (cmsghdr* rights = CMSG_FIRSTHDR(&message); rights; rights = CMSG_NXTHDR(&message, rights)) {
    if (rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS) continue;
    for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
      int fd = -1;
      std::memcpy(&fd, CMSG_DATA(rights) + at, sizeof fd);
      into.fds.at(into.fd_count++).reset(fd);
    }
  }
  return size == 0 && hung_up(socket) ? transfer::closed : transfer::done;
}

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
