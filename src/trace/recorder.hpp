// The observer that writes traces.
#pragma once

#include <cupool/detail/base/process.hpp>

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <ctime>
#include <exception>
#include <mutex>
#include <string>
#include <unordered_map>
#include <vector>

#include "../base/observer.hpp"
#include "files.hpp"
#include "row.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail::trace {

/// Each row is one `write`, with no buffer, so there is nothing to flush at exit or to lose in a crash. A
/// shared mapping would be faster, but a full disk or a truncated file would then kill the program with
/// SIGBUS.
class recorder final : public allocation_observer {
 public:
  static constexpr const char* process_wide_name = "recorder";

  static recorder& instance() noexcept { return process_wide<recorder>(); }

  void start(const std::string& path) {
    const std::lock_guard<std::mutex> lock{mutex_};
    begin(path);
  }

  /// Acts once, and not at all after a call to `start`.
  void start_from_environment(const char* path) noexcept {
    const std::lock_guard<std::mutex> lock{mutex_};
    if (ever_started_) return;
    try {
      begin(path);
      announce_files_ = true;
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s; CUPOOL_TRACE is ignored\n", error.what());
    }
  }

  std::vector<std::string> stop() {
    const std::lock_guard<std::mutex> lock{mutex_};
    std::vector<std::string> written;
    written.swap(paths_);
    end();
    return written;
  }

  void allocated(std::uint64_t pool, void* pointer, std::size_t bytes, CUstream stream,
                 block_tag tag) noexcept override {
    record(pool, "allocate", pointer, bytes, stream, label_of(tag));
  }
  void freed(std::uint64_t pool, void* pointer, std::size_t bytes, CUstream stream) noexcept override {
    record(pool, "free", pointer, bytes, stream, {});
  }
  void failed(std::uint64_t pool, std::size_t bytes, CUstream stream, block_tag tag) noexcept override {
    record(pool, "allocate failure", nullptr, bytes, stream, label_of(tag));
  }

 private:
  /// A program that makes pools in a loop must not run out of descriptors.
  static constexpr std::size_t most_open_files = 32;

  struct pool_file {
    std::string path;
    unique_fd fd;
    bool abandoned = false;
  };

  static std::int64_t microseconds(clockid_t clock) noexcept {
    timespec now{};
    ::clock_gettime(clock, &now);
    return std::int64_t{now.tv_sec} * 1'000'000 + now.tv_nsec / 1000;
  }

  /// Asks the kernel once for each thread, and again after a fork.
  [[nodiscard]] std::uint64_t thread_id() const noexcept {
    thread_local std::uint64_t id = 0, asked_at = 0;
    if (id == 0 || asked_at != forks_) id = static_cast<std::uint64_t>(::syscall(SYS_gettid));
    asked_at = forks_;
    return id;
  }

  void begin(const std::string& path) {
    if (!ever_started_) watch_forks();
    ever_started_ = true;
    end();
    const std::string base = absolute(path);
    if (unique_fd claimed = claim(base)) {
      claimed_ = begin_file(std::move(claimed), base);
      paths_.push_back(base);
    }
    // Rows show local time, like the program's own log, but follow a clock that never steps.
    const std::time_t now = std::time(nullptr);
    std::tm local{};
    ::localtime_r(&now, &local);
    clock_offset_ =
        microseconds(CLOCK_REALTIME) + local.tm_gmtoff * 1'000'000 - microseconds(CLOCK_MONOTONIC);
    base_ = base;
    set_observer(this);
  }

  void end() noexcept {
    if (!base_.empty()) set_observer(nullptr);
    base_.clear();
    forget_files();
    announce_files_ = false;
  }

  /// A child that was forked before CUDA started goes on tracing, but into files of its own.
  static void watch_forks() noexcept {
    ::pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] {
                       recorder& self = instance();
                       self.forget_files();
                       ++self.forks_;
                       self.mutex_.unlock();
                     });
  }

  void close_unclaimed_files() noexcept {
    for (pool_file* file : open_) file->fd.reset();
    open_.clear();
  }

  void forget_files() noexcept {
    close_unclaimed_files();
    claimed_.reset();
    files_.clear();
    paths_.clear();
  }

  void open(pool_file& file, std::uint64_t pool) {
    if (claimed_ && files_.size() == 1) {
      file.path = base_;
      file.fd = std::move(claimed_);
      return;
    }
    if (open_.size() == most_open_files) close_unclaimed_files();
    open_.reserve(most_open_files);
    if (file.path.empty()) {
      const std::string tag = "pid" + std::to_string(::getpid()) + ".pool" + std::to_string(pool);
      unique_fd created = create_tagged(base_, tag, file.path);
      paths_.push_back(file.path);
      file.fd = begin_file(std::move(created), file.path);
      if (announce_files_) std::fprintf(stderr, "cupool: also tracing to %s\n", file.path.c_str());
    } else {
      file.fd.reset(::open(file.path.c_str(), append_flags));
      if (!file.fd) throw_file_error(errno, file.path);
    }
    open_.push_back(&file);
  }

  void append(std::uint64_t pool, std::string_view action, void* pointer, std::size_t bytes, CUstream stream,
              std::string_view scope) {
    const std::lock_guard<std::mutex> lock{mutex_};
    if (base_.empty()) return;
    pool_file& file = files_[pool];
    if (file.abandoned) return;
    file.abandoned = true;  // Stays so after a failure: a trace with a gap would mislead.
    if (!file.fd) open(file, pool);
    const row line{thread_id(), static_cast<std::uint64_t>(microseconds(CLOCK_MONOTONIC) + clock_offset_),
                   action,      reinterpret_cast<std::uintptr_t>(pointer),
                   bytes,       stream == nullptr ? no_stream : reinterpret_cast<std::uintptr_t>(stream)};
    if (!(scope.empty() ? write_all(file.fd.get(), line.text())
                        : write_all(file.fd.get(), line.text_with(scope))))
      throw_file_error(errno, file.path);
    file.abandoned = false;
  }

  void record(std::uint64_t pool, std::string_view action, void* pointer, std::size_t bytes, CUstream stream,
              std::string_view scope) noexcept {
    const int callers_errno = errno;
    int cancellation = 0;  // Cancelling a thread inside `write` would unwind through `noexcept`.
    ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    try {
      append(pool, action, pointer, bytes, stream, scope);
    } catch (const std::exception& error) {
      std::fprintf(stderr, "%s; this pool's trace ends here\n", error.what());
    }
    ::pthread_setcancelstate(cancellation, &cancellation);
    errno = callers_errno;
  }

  std::mutex mutex_;
  std::string base_;  // Empty while tracing is off.
  std::unordered_map<std::uint64_t, pool_file> files_;
  std::vector<pool_file*> open_;  // All but the claimed one, which stays open for its lock.
  std::vector<std::string> paths_;
  std::int64_t clock_offset_ = 0;
  std::uint64_t forks_ = 0;
  unique_fd claimed_;  // Until the first pool takes it.
  bool ever_started_ = false;
  bool announce_files_ = false;
};

}  // namespace detail::trace
CUPOOL_END_NAMESPACE
