// Noticing exit, fork and compute-sanitizer.

#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>
#include <cupool/detail/base/process.hpp>
#include <string_view>

#include "observer.hpp"
#include "surroundings.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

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

inline void begin_exit() noexcept {
  if (exit_observer* const observer = driver_usable() ? observer_of_exit() : nullptr) observer->before_exit();
  process().mode |= process_state::exiting;
}

/// The loader runs this among the last libraries' destructors, and an exit handler that is added then after
/// them all.
[[gnu::destructor]] static void watch_end_of_globals() {
  if (known_here<process_state> == nullptr || observer_of_exit() == nullptr) return;
  on_exit([](int, void*) { observer_of_exit()->after_globals(); }, nullptr);
}

void watch_exit_and_fork() noexcept {
  if (!process().watched.load(std::memory_order_relaxed) && !process().watched.exchange(true)) {
    std::atexit(&begin_exit);
    pthread_atfork(nullptr, nullptr, [] { process().mode |= process_state::forked; });
  }

  // The main thread's thread-locals die before any global, so this also precedes a runtime that starts later.
  struct exit_sentinel {
    ~exit_sentinel() { begin_exit(); }
  };
  thread_local const bool on_main_thread = runs_main();
  if (on_main_thread) {
    [[maybe_unused]] thread_local const exit_sentinel sentinel;
  }
}

bool under_compute_sanitizer() noexcept {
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
