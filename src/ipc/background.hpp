// The background threads of links, and what they must survive: signals, exit, dlclose and fork.
#pragma once

#include <fcntl.h>
#include <pthread.h>

#include <atomic>
#include <csignal>
#include <memory>
#include <mutex>
#include <set>
#include <thread>

#include "../driver/sharing.hpp"
#include "socket.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

/// How often a link looks at its board when nothing else makes it.
inline constexpr std::chrono::milliseconds tick{25};

class background {
 public:
  /// Runs `body` on a thread that takes none of the program's signals.
  template <class Body>
  static std::thread thread(Body body) {
    struct blocked_signals {
      sigset_t before{};
      blocked_signals() noexcept {
        sigset_t all;
        sigfillset(&all);
        pthread_sigmask(SIG_SETMASK, &all, &before);
      }
      ~blocked_signals() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
    } const while_starting;
    return std::thread{std::move(body)};
  }

  /// Runs `link->serve()` in the background. The link lives at least until that returns.
  template <class Link>
  static void start(std::shared_ptr<Link> link) {
    ++state().running;
    try {
      thread([link = std::move(link)]() mutable {
        pthread_setname_np(pthread_self(), "cupool-ipc");
        link->serve();
        link.reset();
        --state().running;
      }).detach();
    } catch (...) {
      --state().running;
      throw;
    }
  }

  static int running() noexcept { return state().running; }

  /// Surrounds a background thread's driver calls. Exit waits for it; after exit has begun, the thread stops
  /// here for good, so that its peer goes on seeing it as alive for as long as the process is.
  class driver_turn {
   public:
    driver_turn() noexcept {
      ++state().in_driver;
      if ((process().mode.load() & process_state::exiting) == 0) return;
      --state().in_driver;
      for (;;) ::pause();
    }
    driver_turn(const driver_turn&) = delete;
    ~driver_turn() { --state().in_driver; }
  };

  /// Keeps a socket from forked children, whose copy would hide this process's death from the peer. They get
  /// an unconnected socket under the same number.
  class kept_from_children {
   public:
    explicit kept_from_children(int socket) : socket_{socket} {
      const std::lock_guard lock{state().mutex};
      state().sockets.insert(socket);
    }
    kept_from_children(const kept_from_children&) = delete;
    ~kept_from_children() {
      const std::lock_guard lock{state().mutex};
      state().sockets.erase(socket_);
    }

   private:
    int socket_;
  };

 private:
  struct shared_state {
    static constexpr const char* process_wide_name = "background";

    /// First used after the driver has started, so the exit handler precedes the driver's.
    shared_state() {
      std::atexit(&before_exit);
      pthread_atfork([] { state().mutex.lock(); }, [] { state().mutex.unlock(); }, &in_child);
    }

    std::atomic<int> running{0};
    std::atomic<int> in_driver{0};
    std::mutex mutex;
    std::set<int> sockets;
  };

  static shared_state& state() noexcept { return process_wide<shared_state>(); }

  static void before_exit() {
    process().mode |= process_state::exiting;
    for (const deadline until{std::chrono::seconds{2}}; state().in_driver != 0 && !until.passed();) {
      std::this_thread::sleep_for(std::chrono::milliseconds{1});
    }
  }

  static void in_child() {
    if (!state().sockets.empty()) {
      const unique_fd dead{::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)};
      for (const int socket : state().sockets) ::dup3(dead.get(), socket, O_CLOEXEC);
    }
    state().running = 0;
    state().in_driver = 0;
    state().mutex.unlock();
  }
};

/// One end of the socket pair that outlives a channel, carries a link's control messages, and hangs up when
/// the peer dies.
class lifeline {
 public:
  explicit lifeline(unique_fd socket) : socket_{std::move(socket)} {}

  int fd() const noexcept { return socket_.get(); }

  /// Whether the message went out before `until`.
  bool say(message_type type, std::uint64_t value, const deadline& until,
           const attachments& attached = {}) const noexcept try {
    const control_message message = make_control(type, value);
    transfer result = transfer::would_block;
    while ((result = try_send(fd(), bytes_of(message), {}, attached)) == transfer::would_block) {
      if (until.passed() || !wait_for(fd(), POLLOUT, until)) break;
    }
    return result == transfer::done;
  } catch (...) {
    return false;
  }

 private:
  unique_fd socket_;
  background::kept_from_children kept_{socket_.get()};
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
