// Sockets by which the package's processes find each other, and the fixed-size messages that they exchange.
#pragma once

#include <sys/random.h>

#include <src/ipc/background.hpp>
#include <src/ipc/rendezvous.hpp>

namespace cupool::python {

namespace sockets = ipc::detail;
using sockets::bytes_of;

template <class Bytes>
Bytes drawn_at_random() {
  Bytes value{};
  if (::getrandom(&value, sizeof value, 0) != sizeof value) sockets::throw_errno("draw a random name");
  return value;
}

/// In the abstract namespace, which leaves no file behind.
class abstract_address {
 public:
  abstract_address(const std::string& service, std::uint64_t number) {
    const std::string name = "cupool-" + service + "-" + std::to_string(number);
    size_ = offsetof(sockaddr_un, sun_path) + 1 + name.copy(address_.sun_path + 1, 64);
  }

  void listen(int socket) const {
    if (::bind(socket, get(), size_) != 0 || ::listen(socket, SOMAXCONN) != 0)
      sockets::throw_errno("listen for receivers");
  }

  /// Gives 0 or the errno.
  [[nodiscard]] int connect(int socket) const noexcept {
    return ::connect(socket, get(), size_) == 0 ? 0 : errno;
  }

 private:
  [[nodiscard]] const sockaddr* get() const noexcept { return reinterpret_cast<const sockaddr*>(&address_); }

  sockaddr_un address_{AF_UNIX, {}};
  socklen_t size_;
};

/// Empty after a long wait, or a failure.
inline detail::unique_fd accept_next(int listener) {
  sockets::wait_for(listener, POLLIN, sockets::deadline{std::chrono::hours{1}});
  detail::unique_fd peer{::accept4(listener, nullptr, nullptr, SOCK_CLOEXEC)};
  // Without a descriptor to spare, the connection stays queued.
  if (!peer) std::this_thread::sleep_for(sockets::tick);
  return peer;
}

/// False unless one message of the right size arrives in time.
template <class Message>
bool receive(int socket, const sockets::deadline& until, Message& into,
             detail::unique_fd* descriptor = nullptr) {
  const auto received = std::make_unique<sockets::packet>();
  if (!sockets::wait_for(socket, POLLIN, until) ||
      sockets::try_receive(socket, *received) != sockets::transfer::done || received->size != sizeof into)
    return false;
  std::memcpy(&into, received->storage.data(), sizeof into);
  if (descriptor != nullptr) *descriptor = std::move(received->fds[0]);
  return true;
}

}  // namespace cupool::python
