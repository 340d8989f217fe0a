// Copies between the device and host memory that is not pinned, at the speed of the link.
//
// Pinning memory takes longer than filling it. Unpinning takes as long as the copy again, and holds up every
// other thread's driver calls. So several threads pass the data through small pinned buffers instead.
#pragma once

#include <atomic>
#include <exception>
#include <thread>

#include "../driver/service_context.hpp"
#include "host_block.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// One thread's means of copying. Sizes are multiples of `zone`, and each copy has ended at its return.
class courier {
 public:
  /// With twice as much, they fall out of the CPU's caches.
  static constexpr std::size_t piece = zone, buffer_size = 2 * piece;

  /// With no `buffers`, the driver does the staging, which is slow.
  explicit courier(std::uintptr_t buffers) CUPOOL_UNLOCKED : buffers_{buffers} {}
  courier(const courier&) = delete;
  courier& operator=(const courier&) = delete;

  /// After a failure, a copy may still be queued.
  ~courier() {
    if (!try_synchronize(stream_.get())) try_synchronize(stream_.get());
  }

  void copy_pinned(std::uintptr_t to, std::uintptr_t from, std::size_t bytes) CUPOOL_UNLOCKED {
    copy_on(stream_.get(), to, from, bytes);
    synchronize(stream_.get());
  }

  void copy_to_host(std::uintptr_t to, std::uintptr_t from, std::size_t bytes) CUPOOL_UNLOCKED {
    if (buffers_ == 0) return copy_pinned(to, from, bytes);
    copy_on(stream_.get(), buffer_for(0), from, piece);
    for (std::size_t at = 0; at < bytes; at += piece) {
      synchronize(stream_.get());
      if (at + piece < bytes) copy_on(stream_.get(), buffer_for(at + piece), from + at + piece, piece);
      copy_on_host(to + at, buffer_for(at), piece);
    }
  }

  void copy_to_device(std::uintptr_t to, std::uintptr_t from, std::size_t bytes) CUPOOL_UNLOCKED {
    if (buffers_ == 0) return copy_pinned(to, from, bytes);
    for (std::size_t at = 0; at < bytes; at += piece) {
      copy_on_host(buffer_for(at), from + at, piece);
      if (at != 0) synchronize(stream_.get());
      copy_on(stream_.get(), to + at, buffer_for(at), piece);
    }
    synchronize(stream_.get());
  }

 private:
  [[nodiscard]] std::uintptr_t buffer_for(std::size_t offset) const noexcept {
    return buffers_ + offset % buffer_size;
  }

  const std::uintptr_t buffers_;
  const unique_stream stream_ = make_stream();
};

/// How many threads are worth starting to move `bytes`.
inline std::size_t crew_size_for(std::size_t bytes) noexcept {
  // One core copies about a sixth of what the link carries.
  constexpr std::size_t most = 12, least_share = 32 * mebibyte;
  return std::min({most, std::size_t{host_cores()}, bytes / least_share + 1});
}

/// Calls `work(member)` on up to `size` threads, the caller's among them. Throws the first failure once all
/// have ended.
template <class Work>
void run_together(std::size_t size, Work work) {
  std::exception_ptr failure;
  std::atomic<bool> has_failed{false};
  const auto run = [&](std::size_t member) {
    try {
      work(member);
    } catch (...) {
      if (!has_failed.exchange(true)) failure = std::current_exception();
    }
  };
  std::vector<std::thread> threads;
  try {
    while (threads.size() + 1 < size) threads.emplace_back(run, threads.size() + 1);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads only take longer.
  }
  run(0);
  for (std::thread& thread : threads) thread.join();
  if (failure) std::rethrow_exception(failure);
}

/// What a crew moves.
struct cargo {
  std::size_t tasks = 0;
  std::size_t copied_bytes = 0;
  bool needs_buffers = false;
};

/// Calls `task(number, courier)` for each of the tasks, in the current context, until one throws. With
/// buffers, its end waits for the device.
template <class Task>
void run_crew(int device, const cargo& load, Task task) CUPOOL_UNLOCKED {
  const std::size_t size = std::min(crew_size_for(load.copied_bytes), load.tasks);
  if (size == 0) return;
  CUcontext context = current_context().handle;
  std::optional<host_block> buffers;
  if (load.needs_buffers) {
    buffers.emplace(device, size * courier::buffer_size);
    buffers->try_pin();
    if (!buffers->is_pinned()) buffers->try_pin();
  }
  const std::uintptr_t first = buffers && buffers->is_pinned() ? buffers->span().base : 0;
  std::atomic<std::size_t> next{0};
  run_together(size, [&](std::size_t member) {
    try {
      const context_scope scope{context};
      courier own{first != 0 ? first + member * courier::buffer_size : 0};
      for (std::size_t number = 0; (number = next++) < load.tasks;) task(number, own);
    } catch (...) {
      next = load.tasks;
      throw;
    }
  });
}

}  // namespace detail
CUPOOL_END_NAMESPACE
