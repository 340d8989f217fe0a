// Helpers for the sharing tests, with and without a GPU.
#pragma once

#include <cupool/ipc.hpp>
#include <src/ipc/background.hpp>

#include <catch2/catch_test_macros.hpp>

#include <fcntl.h>
#include <sys/stat.h>

#include <chrono>
#include <cstdlib>
#include <filesystem>
#include <optional>
#include <string>
#include <thread>

namespace cupool::test {

using namespace std::chrono_literals;

inline constexpr std::size_t KiB = 1024, MiB = 1024 * KiB, GiB = 1024 * MiB;

/// The time-out of calls that should succeed.
inline constexpr std::chrono::milliseconds patience = 30s;

inline memory_pool_properties shareable(bool cache = true, std::size_t cap = 0) {
  memory_pool_properties properties;
  properties.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  properties.cache = cache;
  properties.max_pool_size = cap;
  return properties;
}

inline memory_pool_properties shareable_pages(std::size_t cap = 0) {
  memory_pool_properties properties = shareable(/*cache=*/true, cap);
  properties.backing = backing::pages;
  return properties;
}

inline std::size_t bytes_in(const memory_pool_base& pool) {
  return pool.statistics().live_bytes + pool.statistics().cached_bytes;
}

/// The code of the ipc::error that `call` throws, if any.
template <class Call>
std::optional<ipc::errc> failure_of(Call call) {
  try {
    call();
  } catch (const ipc::error& failure) {
    return failure.code();
  }
  return std::nullopt;
}

template <class Condition>
bool eventually(Condition holds) {
  for (const ipc::detail::deadline until{patience}; !holds(); std::this_thread::sleep_for(1ms)) {
    if (until.passed()) return false;
  }
  return true;
}

struct descriptor_count {
  int open = 0;
  int inheritable = 0;
};

/// UBSan opens a pipe for a moment whenever a thread meets a new dynamic type, which a link's thread still
/// does after its link has ended. The library opens no pipe, and the other builds count them.
inline bool may_be_the_sanitizers([[maybe_unused]] int fd) {
#ifdef CUPOOL_TEST_UBSAN
  struct stat status{};
  return ::fstat(fd, &status) != 0 || S_ISFIFO(status.st_mode);
#else
  return false;
#endif
}

inline descriptor_count count_descriptors() {
  descriptor_count count;
  for (const auto& entry : std::filesystem::directory_iterator{"/proc/self/fd"}) {
    const int fd = std::stoi(entry.path().filename());
    const int flags = ::fcntl(fd, F_GETFD);
    if (flags < 0 || may_be_the_sanitizers(fd)) continue;
    ++count.open;
    count.inheritable += (flags & FD_CLOEXEC) == 0;
  }
  return count;
}

/// Waits until every link of this process has ended.
inline bool links_end() {
  return eventually([] { return ipc::detail::background::running() == 0; });
}

class temporary_folder {
 public:
  temporary_folder() { REQUIRE(::mkdtemp(path_.data()) != nullptr); }
  temporary_folder(const temporary_folder&) = delete;
  ~temporary_folder() { std::filesystem::remove_all(path_); }

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_ = "/tmp/cupool-test-XXXXXX";
};

}  // namespace cupool::test
