// How two processes find each other through a path, and decide to trust each other.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <filesystem>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "socket.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

class socket_address {
 public:
  explicit socket_address(const std::string& path) {
    if (path.empty() || path.size() >= sizeof address_.sun_path || path.find('\0') != std::string::npos) {
      throw std::invalid_argument{"cupool: a socket path needs 1 to " +
                                  std::to_string(sizeof address_.sun_path - 1) +
                                  " characters, none of them null: '" + path + "'"};
    }
    address_.sun_family = AF_UNIX;
    path.copy(address_.sun_path, path.size());
  }

  /// These two return 0 or the errno.
  int bind(int socket) const noexcept { return ::bind(socket, get(), sizeof address_) == 0 ? 0 : errno; }
  int connect(int socket) const noexcept {
    return ::connect(socket, get(), sizeof address_) == 0 ? 0 : errno;
  }

 private:
  const sockaddr* get() const noexcept { return reinterpret_cast<const sockaddr*>(&address_); }

  sockaddr_un address_{};
};

inline unique_fd make_socket(int type = SOCK_SEQPACKET) {
  unique_fd socket{::socket(AF_UNIX, type | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)};
  if (!socket) throw_errno("create a socket");
  return socket;
}

inline void check_peer(int socket, const std::vector<uid_t>& trusted) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0) throw_errno("identify the peer");
  if (std::find(trusted.begin(), trusted.end(), peer.uid) != trusted.end()) return;
  throw error{errc::untrusted_peer, "the peer runs as user " + std::to_string(peer.uid) +
                                        ", who is not trusted: add the id to ipc::trust::users to allow it"};
}

/// Waits for the listener to appear, so that either side may start first.
inline unique_fd connect_to(const std::string& path, const std::vector<uid_t>& trusted,
                            const deadline& until) {
  const socket_address address{path};
  for (;;) {
    unique_fd socket = make_socket();
    const int failure = address.connect(socket.get());
    if (failure == 0) {
      check_peer(socket.get(), trusted);
      return socket;
    }
    if (failure != ENOENT && failure != ECONNREFUSED && failure != EAGAIN && failure != EINTR) {
      throw_errno("connect to " + path, failure);
    }
    if (until.passed()) {
      throw error{errc::timed_out, "no listener answered at " + path +
                                       " in time: " + std::generic_category().message(failure)};
    }
    std::this_thread::sleep_for(std::chrono::milliseconds{5});
  }
}

/// A listening socket and its file.
class bound_socket {
 public:
  bound_socket(const std::string& path, std::vector<uid_t> trusted) : trusted_{std::move(trusted)} {
    const socket_address address{path};
    path_ = std::filesystem::absolute(path);
    const bool alone =
        std::all_of(trusted_.begin(), trusted_.end(), [](uid_t u) { return u == ::geteuid(); });
    // The file takes the socket's mode, so it is never open to others by accident.
    ::fchmod(socket_.get(), 0600);

    int failure = address.bind(socket_.get());
    if (failure == EADDRINUSE) failure = replace_stale_socket(address);
    if (failure == EADDRINUSE) throw in_use("another process has just taken it");
    if (failure != 0) throw_errno("listen at " + path, failure);
    if (::lstat(path_.c_str(), &file_) != 0 || ::chmod(path_.c_str(), alone ? 0600 : 0666) != 0 ||
        ::listen(socket_.get(), SOMAXCONN) != 0) {
      failure = errno;
      remove_file();
      throw_errno("listen at " + path, failure);
    }
  }

  bound_socket(const bound_socket&) = delete;
  bound_socket& operator=(const bound_socket&) = delete;
  ~bound_socket() { remove_file(); }

  int fd() const noexcept { return socket_.get(); }

  unique_fd accept(const deadline& until) const {
    for (;;) {
      unique_fd peer{::accept4(fd(), nullptr, nullptr, SOCK_CLOEXEC)};
      if (peer) {
        check_peer(peer.get(), trusted_);
        return peer;
      }
      if (errno != EAGAIN && errno != EINTR && errno != ECONNABORTED) throw_errno("accept a connection");
      if (!wait_for(fd(), POLLIN, until)) {
        throw error{errc::timed_out, "nobody connected to " + path_.string() + " in time"};
      }
    }
  }

 private:
  error in_use(const std::string& reason) const {
    return {errc::path_in_use, "cannot listen at " + path_.string() + ": " + reason};
  }

  /// Returns as bind does. Without the folder's lock, two listeners could both find the file stale, and the
  /// second would remove the first one's new socket.
  int replace_stale_socket(const socket_address& address) {
    const unique_fd folder{::open(path_.parent_path().c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC)};
    if (!folder) return errno;
    for (const deadline until{std::chrono::seconds{2}}; ::flock(folder.get(), LOCK_EX | LOCK_NB) != 0;) {
      if (until.passed()) throw in_use("the path exists, and its folder cannot be locked to replace it");
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
    struct stat found{};
    if (::lstat(path_.c_str(), &found) == 0) {
      if (!S_ISSOCK(found.st_mode)) throw in_use("it exists and is not a socket");
      if (found.st_uid != ::geteuid()) throw in_use("the socket there belongs to another user");
      // A datagram probe finds a socket that is bound but not yet listening, and queues no connection on it.
      for (const int type : {SOCK_DGRAM, SOCK_SEQPACKET}) {
        if (address.connect(make_socket(type).get()) != ECONNREFUSED) throw in_use("a live socket is there");
      }
      if (::unlink(path_.c_str()) != 0) return errno;
    }
    return address.bind(socket_.get());
  }

  /// Spares a file that has replaced ours, and the parent's file in a forked child.
  void remove_file() const noexcept {
    struct stat found{};
    if (::getpid() == creator_ && ::lstat(path_.c_str(), &found) == 0 && found.st_dev == file_.st_dev &&
        found.st_ino == file_.st_ino) {
      ::unlink(path_.c_str());
    }
  }

  std::vector<uid_t> trusted_;
  std::filesystem::path path_;
  unique_fd socket_ = make_socket();
  struct stat file_{};
  pid_t creator_ = ::getpid();
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
