// What the whole process shares with the fast path: whether CUDA may be called, and who watches.
#pragma once

#include <cuda.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <cupool/detail/process_wide.hpp>
#include <cupool/errors.hpp>
#include <string_view>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Hears of a free before it and of an allocation after it, so that an address never seems to be live twice.
/// Synchronous calls give a null stream. Calls may still arrive after an observer was replaced.
struct allocation_observer {
  virtual void allocated(std::uint64_t pool, void* pointer, std::size_t bytes, CUstream stream) noexcept = 0;
  virtual void freed(std::uint64_t pool, void* pointer, std::size_t bytes, CUstream stream) noexcept = 0;
  virtual void failed(std::uint64_t pool, std::size_t bytes, CUstream stream) noexcept = 0;

 protected:
  ~allocation_observer() = default;
};

struct process_state {
  static constexpr const char* process_wide_name = "process";
  static constexpr unsigned exiting = 1, forked = 2, observed = 4;

  std::atomic<unsigned> mode{0};  ///< One word, so that a hit tests it once.
  std::atomic<allocation_observer*> observer{nullptr};
  std::atomic<std::uint64_t> pools{0};
  std::atomic<bool> watched{false};  ///< For exit and fork.
};

CUPOOL_INLINE process_state& process() noexcept { return process_wide<process_state>(); }

/// False once exit has begun, when even an event query can crash, and in a forked child.
inline bool driver_usable() noexcept {
  return (process().mode.load(std::memory_order_relaxed) & ~process_state::observed) == 0;
}

inline void require_driver_usable() {
  if (driver_usable()) return;
  if ((process().mode & process_state::forked) != 0) {
    throw cuda_error{cudaErrorInitializationError,
                     "cupool: CUDA cannot be used in a child forked after it started: fork earlier, or exec"};
  }
  throw cuda_error{cudaErrorCudartUnloading, "cupool: CUDA cannot be used after exit has begun"};
}

inline void set_observer(allocation_observer* observer) noexcept {
  process().observer = observer;
  if (observer != nullptr) {
    process().mode |= process_state::observed;
  } else {
    process().mode &= ~process_state::observed;
  }
}

/// Whether this is the thread that runs `main`. In a child that was forked from a worker, the worker has the
/// process's id too, but it can end while the process goes on. Only a worker's descriptor lies in its own
/// stack.
inline bool runs_main() noexcept {
  if (syscall(SYS_gettid) != getpid()) return false;
  pthread_attr_t attributes;
  if (pthread_getattr_np(pthread_self(), &attributes) != 0) return true;  // It needs /proc only for `main`.
  void* stack = nullptr;
  std::size_t size = 0;
  pthread_attr_getstack(&attributes, &stack, &size);
  pthread_attr_destroy(&attributes);
  return pthread_self() - reinterpret_cast<std::uintptr_t>(stack) >= size;
}

/// Call after the driver has started: exit handlers run in reverse, so this one precedes the driver's.
inline void watch_exit_and_fork() noexcept {
  if (!process().watched.load(std::memory_order_relaxed) && !process().watched.exchange(true)) {
    std::atexit([] { process().mode |= process_state::exiting; });
    pthread_atfork(nullptr, nullptr, [] { process().mode |= process_state::forked; });
  }

  // The main thread's thread-locals die before any global, so this also precedes a runtime that starts later.
  struct exit_sentinel {
    ~exit_sentinel() { process().mode |= process_state::exiting; }
  };
  thread_local const bool on_main_thread = runs_main();
  if (on_main_thread) {
    [[maybe_unused]] thread_local const exit_sentinel sentinel;
  }
}

inline bool under_compute_sanitizer() noexcept {
  static const bool found = [] {
    for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
      if (std::string_view{*entry}.rfind("NV_SANITIZER_INJECTION_", 0) == 0) return true;
    }
    return false;
  }();
  return found;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
