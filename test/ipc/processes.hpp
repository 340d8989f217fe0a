// Runs one test case as several processes. A child is this program again, started on the same test case:
//
//   TEST_CASE("...") {
//     if (child_runs([](peer& parent) { ... })) return;
//     child other;
//     ...
//     other.finish();
//   }
#pragma once

#include "common.hpp"

#include <catch2/interfaces/catch_interfaces_capture.hpp>

#include <spawn.h>
#include <sys/wait.h>

#include <csignal>
#include <cstdio>
#include <string>
#include <vector>

namespace cupool::test {

/// The other process: a channel to it, and a plain socket to pace the two.
struct peer {
  ipc::channel channel;
  ipc::detail::unique_fd side;

  template <class Value = char>
  void tell(const Value& value = {}, int fd = -1) const {
    ipc::detail::attachments attached;
    if (fd >= 0) attached.add(fd);
    REQUIRE(try_send(side.get(), ipc::detail::bytes_of(value), {}, attached) == ipc::detail::transfer::done);
  }

  template <class Value = char>
  Value hear(int* fd = nullptr) const {
    ipc::detail::packet packet;
    REQUIRE(ipc::detail::wait_for(side.get(), POLLIN, ipc::detail::deadline{2 * patience}));
    REQUIRE(try_receive(side.get(), packet) == ipc::detail::transfer::done);
    if (fd) *fd = packet.fds[0].release();
    return ipc::detail::read_record<Value>(packet.bytes());
  }
};

class child : public peer {
 public:
  /// `setting` is added to the child's environment.
  explicit child(const std::string& setting = "CUPOOL_TEST_SETTING=") {
    auto [mine, theirs] = ipc::channel_pair();
    auto [my_side, their_side] = ipc::detail::make_socket_pair();
    channel = std::move(mine);
    side = std::move(my_side);

    // Duplicating a descriptor onto itself lets it survive the exec.
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    for (const int fd : {theirs.fd(), their_side.get()}) posix_spawn_file_actions_adddup2(&actions, fd, fd);

    const std::string fds =
        "CUPOOL_TEST_CHILD=" + std::to_string(theirs.fd()) + " " + std::to_string(their_side.get());
    const std::string replaced = setting.substr(0, setting.find('=') + 1);
    std::vector<const char*> environment{fds.c_str(), setting.c_str()};
    for (char** entry = environ; *entry; ++entry) {
      if (std::string_view{*entry}.rfind(replaced, 0) != 0) environment.push_back(*entry);
    }
    environment.push_back(nullptr);

    std::string name;
    for (const char c : Catch::getResultCapture().getCurrentTestName())
      name += c == ',' ? "\\," : std::string{c};
    const std::string program = std::filesystem::read_symlink("/proc/self/exe");
    const char* arguments[] = {program.c_str(), name.c_str(), "--reporter=compact", nullptr};
    const int failure = posix_spawn(&pid_, program.c_str(), &actions, nullptr, const_cast<char**>(arguments),
                                    const_cast<char**>(environment.data()));
    posix_spawn_file_actions_destroy(&actions);
    REQUIRE(failure == 0);
  }

  child(const child&) = delete;
  ~child() {
    if (pid_ == 0) return;
    kill();
    ::waitpid(pid_, nullptr, 0);
  }

  /// Returns while the child is still dying.
  void kill() const { ::kill(pid_, SIGKILL); }

  /// Waits for the child, all of whose assertions must have held.
  void finish() {
    int status = -1;
    REQUIRE(eventually([&] { return ::waitpid(pid_, &status, WNOHANG) == pid_; }));
    pid_ = 0;
    REQUIRE(status == 0);
  }

 private:
  pid_t pid_ = 0;
};

/// In a child, runs `body` and returns true.
template <class Body>
bool child_runs(Body body) {
  const char* fds = std::getenv("CUPOOL_TEST_CHILD");
  if (!fds) return false;
  char* rest = nullptr;
  const auto channel = static_cast<int>(std::strtol(fds, &rest, 10));
  peer parent{ipc::channel::adopt(channel), ipc::detail::unique_fd{std::stoi(rest)}};
  body(parent);
  return true;
}

}  // namespace cupool::test
