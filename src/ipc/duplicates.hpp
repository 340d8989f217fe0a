#pragma once

#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <cupool/ipc/error.hpp>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

/// The driver keeps a duplicate of an imported pool's descriptor, which is not close-on-exec, and does not
/// say which it is. This marks the inheritable descriptors of that file that appear during its life.
class duplicates_closed_on_exec {
 public:
  explicit duplicates_closed_on_exec(int fd) {
    if (::fstat(fd, &file_) != 0) throw error{errc::missing_descriptor, "the pool's descriptor is not open"};
    for_each_inheritable([&](int found) { before_.push_back(found); });
  }
  duplicates_closed_on_exec(const duplicates_closed_on_exec&) = delete;
  ~duplicates_closed_on_exec() {
    for_each_inheritable([&](int found) {
      if (std::count(before_.begin(), before_.end(), found) == 0) ::fcntl(found, F_SETFD, FD_CLOEXEC);
    });
  }

 private:
  /// A duplicate gets the lowest free number; the margin is for what other threads open and close meanwhile.
  template <class Visit>
  void for_each_inheritable(Visit visit) {
    const int end_before = end_;
    int fd = 0;
    for (int unused = 0; end_before != 0 ? fd < end_before : unused < 64; ++fd) {
      const int flags = ::fcntl(fd, F_GETFD);
      unused += flags < 0 ? 1 : 0;
      struct stat found{};
      if (flags == 0 && ::fstat(fd, &found) == 0 && found.st_dev == file_.st_dev &&
          found.st_ino == file_.st_ino) {
        visit(fd);
      }
    }
    end_ = fd;
  }

  struct stat file_{};
  int end_ = 0;
  std::vector<int> before_;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
