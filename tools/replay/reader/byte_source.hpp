// The bytes of a file or of standard input, unpacked if they are compressed.
#pragma once

#include <fcntl.h>
#include <spawn.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cupool/detail/base/descriptor.hpp>
#include <stdexcept>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

namespace cupool::replay {

/// A fault in the input. `read_trace` adds the file and the line.
class bad_input : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The program that unpacks data beginning with `head`, or null.
inline const char* unpacker_for(std::string_view head) {
  if (head.substr(0, 5) == "\3757zXZ") return "xz";
  if (head.substr(0, 2) == "\037\213") return "gzip";
  if (head.substr(0, 4) == "\050\265\057\375") return "zstd";
  return nullptr;
}

/// Unpacking runs in a child process: it needs no library, and overlaps with parsing.
class byte_source {
 public:
  explicit byte_source(const std::string& path) {
    file_.reset(path == "-" ? ::fcntl(STDIN_FILENO, F_DUPFD_CLOEXEC, 0)
                            : ::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (file_.get() < 0) fail("cannot open it", errno);
    struct stat status{};
    if (::fstat(file_.get(), &status) != 0 || !S_ISREG(status.st_mode)) return;
    size_ = status.st_size;
    std::array<char, 8> head{};
    if (::pread(file_.get(), head.data(), head.size(), ::lseek(file_.get(), 0, SEEK_CUR)) <= 0) return;
    if (const char* program = unpacker_for({head.data(), head.size()})) unpack_with(program);
  }
  byte_source(const byte_source&) = delete;
  byte_source& operator=(const byte_source&) = delete;
  ~byte_source() { reap(); }

  /// Returns fewer than `capacity` bytes only at the end.
  std::size_t read(char* out, std::size_t capacity) {
    std::size_t total = 0;
    while (!ended_ && total < capacity) {
      const ssize_t count = ::read(child_ > 0 ? pipe_.get() : file_.get(), out + total, capacity - total);
      if (count < 0 && errno != EINTR) fail("cannot read it", errno);
      if (count > 0) total += static_cast<std::size_t>(count);
      if (count == 0) {
        ended_ = true;
        reap();
      }
    }
    return total;
  }

  /// From 0 to 1, or negative for a pipe. The child shares this file's offset.
  [[nodiscard]] double part_read() const {
    if (size_ <= 0) return -1;
    return static_cast<double>(::lseek(file_.get(), 0, SEEK_CUR)) / static_cast<double>(size_);
  }

  /// Whether compressed data ended early or was damaged. Known at the end.
  [[nodiscard]] bool damaged() const { return damaged_; }

 private:
  [[noreturn]] static void fail(const std::string& what, int code) {
    throw bad_input(what + ": " + std::generic_category().message(code));
  }

  void unpack_with(const std::string& program) {
    std::array<int, 2> ends{};
    if (::pipe2(ends.data(), O_CLOEXEC) != 0) fail("cannot make a pipe", errno);
    pipe_.reset(ends[0]);
    detail::unique_fd output;
    output.reset(ends[1]);
    int code = spawn({program, "-dc"}, output.get());
    if (code == ENOENT && program == "xz") {  // Slim container images often have Python and no xz.
      code =
          spawn({"python3", "-Ic",
                 "import lzma,shutil,sys;shutil.copyfileobj(lzma.open(sys.stdin.buffer),sys.stdout.buffer)"},
                output.get());
    }
    if (code != 0) fail("it is compressed, and `" + program + "` cannot be run", code);
  }

  int spawn(std::vector<std::string> words, int output) {
    std::vector<char*> arguments(words.size() + 1);
    for (std::size_t i = 0; i < words.size(); ++i) arguments[i] = words[i].data();
    posix_spawn_file_actions_t actions;
    ::posix_spawn_file_actions_init(&actions);
    ::posix_spawn_file_actions_adddup2(&actions, file_.get(), STDIN_FILENO);
    ::posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
    ::posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
    pid_t child = 0;
    const int code = ::posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
    ::posix_spawn_file_actions_destroy(&actions);
    if (code == 0) child_ = child;
    return code;
  }

  /// Closing the pipe ends a child that still has data to write.
  void reap() noexcept {
    if (child_ <= 0) return;
    pipe_.reset();
    int status = 0;
    while (::waitpid(child_, &status, 0) < 0 && errno == EINTR) {
    }
    damaged_ = status != 0;
    child_ = 0;
  }

  detail::unique_fd file_;
  detail::unique_fd pipe_;
  pid_t child_ = 0;
  off_t size_ = 0;
  bool ended_ = false;
  bool damaged_ = false;
};

}  // namespace cupool::replay
