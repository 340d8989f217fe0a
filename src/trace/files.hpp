// Names and creates trace files, so that no process or pool writes over another's.
#pragma once

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <cupool/detail/base/descriptor.hpp>
#include <string>
#include <string_view>
#include <system_error>

CUPOOL_BEGIN_NAMESPACE
namespace detail::trace {

inline constexpr std::string_view header = "Thread,Time,Action,Pointer,Size,Stream,Scope\n";
inline constexpr int append_flags = O_WRONLY | O_APPEND | O_CLOEXEC;
inline constexpr mode_t file_mode = 0666;

[[noreturn]] inline void throw_file_error(int code, const std::string& path, const char* detail = "") {
  throw std::system_error(code, std::generic_category(), "cupool: cannot trace to \"" + path + "\"" + detail);
}

/// Leaves the cause of a failure in `errno`.
inline bool write_all(int fd, std::string_view text) noexcept {
  while (!text.empty()) {
    const ssize_t count = ::write(fd, text.data(), text.size());
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) text.remove_prefix(static_cast<std::size_t>(count));
  }
  return true;
}

/// Keeps later files beside the first if the program changes directory.
inline std::string absolute(const std::string& path) {
  if (path.empty()) throw_file_error(ENOENT, path);
  if (path.front() == '/') return path;
  std::string directory(4096, '\0');
  if (::getcwd(directory.data(), directory.size()) == nullptr) return path;
  directory.resize(directory.find('\0'));
  return directory + "/" + path;
}

/// Puts `tag` before the extension: "/runs/job.csv" becomes "/runs/job.tag.csv".
inline std::string tagged(std::string path, const std::string& tag) {
  const std::size_t dot = path.rfind('.');
  const bool has_extension = dot != std::string::npos && dot > path.rfind('/') + 1;
  return path.insert(has_extension ? dot : path.size(), "." + tag);
}

inline unique_fd begin_file(unique_fd file, const std::string& path) {
  if (!write_all(file.get(), header)) throw_file_error(errno, path);
  return file;
}

/// Creates `base` with `tag`, numbered if that is taken: containers that share a folder repeat process ids.
inline unique_fd create_tagged(const std::string& base, const std::string& tag, std::string& path) {
  for (unsigned attempt = 1;; ++attempt) {
    path = tagged(base, attempt == 1 ? tag : tag + "-" + std::to_string(attempt));
    unique_fd file{::open(path.c_str(), append_flags | O_CREAT | O_EXCL, file_mode)};
    if (file) return file;
    if (errno != EEXIST) throw_file_error(errno, path);
  }
}

/// Takes `path` itself, under a lock that lasts until the descriptor is closed or the process dies.
/// Empty if another process has it. Workers that run one after another share a name, so an earlier trace
/// moves aside.
inline unique_fd claim(const std::string& path) {
  for (;;) {
    struct stat named{};
    if (::lstat(path.c_str(), &named) == 0 && !S_ISREG(named.st_mode)) {
      throw_file_error(EINVAL, path, ", which is not a regular file");
    }
    unique_fd file{::open(path.c_str(), append_flags | O_CREAT | O_NOFOLLOW, file_mode)};
    if (!file) throw_file_error(errno, path);
    if (::flock(file.get(), LOCK_EX | LOCK_NB) != 0) return {};  // Also on a file system with no locks.
    struct stat opened{};
    if (::fstat(file.get(), &opened) != 0) throw_file_error(errno, path);
    if (::lstat(path.c_str(), &named) != 0 || named.st_ino != opened.st_ino)
      return {};  // It just moved aside.
    if (opened.st_size == 0) return file;
    std::string aside;
    create_tagged(path, "old", aside);
    if (::rename(path.c_str(), aside.c_str()) != 0) throw_file_error(errno, path);
  }
}

}  // namespace detail::trace
CUPOOL_END_NAMESPACE
