// Host memory straight from the kernel, in huge pages.
#pragma once

#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cupool/detail/base/extent.hpp>
#include <thread>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// What a forked child has of a mapping. Most kernels give a shared one no huge pages, which slows its
/// pinning.
enum class inheritance { none, shared };

/// Starts at a multiple of `zone`, which is the size of a huge page. Null if there is no room.
inline void* map_host_pages(std::size_t bytes, inheritance in_child = inheritance::none) noexcept {
  bytes = round_up(bytes, zone);
  const int visibility = in_child == inheritance::shared ? MAP_SHARED : MAP_PRIVATE;
  void* const mapped = mmap(nullptr, bytes + zone, PROT_READ | PROT_WRITE, visibility | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) return nullptr;
  const std::size_t gap = -reinterpret_cast<std::uintptr_t>(mapped) % zone;
  char* const base = static_cast<char*>(mapped) + gap;
  if (gap != 0) munmap(mapped, gap);
  munmap(base + bytes, zone - gap);
  madvise(base, bytes, MADV_HUGEPAGE);
  // A fork would copy all that is pinned. On older kernels, it could part the parent from the GPU's pages.
  if (in_child == inheritance::none) madvise(base, bytes, MADV_DONTFORK);
  return base;
}

inline void unmap_host_pages(void* base, std::size_t bytes) noexcept { munmap(base, round_up(bytes, zone)); }

/// Maps the memory of shared mappings once more, side by side from `base`, in place of what is there.
inline bool map_again(const std::vector<extent>& mappings, void* base) noexcept {
  auto* next = static_cast<char*>(base);
  for (const extent one : mappings) {
    if (mremap(reinterpret_cast<void*>(one.base), 0, one.size, MREMAP_MAYMOVE | MREMAP_FIXED, next) ==
        MAP_FAILED)
      return false;
    next += one.size;
  }
  return true;
}

/// A shared mapping keeps its contents, but no longer counts as resident.
inline void forget_residence(extent mapping) noexcept {
  madvise(reinterpret_cast<void*>(mapping.base), mapping.size, MADV_DONTNEED);
}

inline std::size_t host_memory_size() noexcept {
  return static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES)) * static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
}

/// A preference and not a rule, under which a full node would make the kernel kill the process.
inline bool prefer_node_in_kernel(void* base, std::size_t bytes, int node) {
  constexpr int preferred = 1;  // MPOL_PREFERRED
  constexpr std::size_t bits = 8 * sizeof(unsigned long);
  std::vector<unsigned long> mask(static_cast<std::size_t>(node) / bits + 2);
  mask[node / bits] = 1UL << node % bits;
  return syscall(SYS_mbind, base, bytes, preferred, mask.data(), mask.size() * bits, 0) == 0;
}

/// Clearing the pages is most of the time of pinning them. So other threads fault them in from the bottom up,
/// and `pin`, which would otherwise do that alone, follows them.
inline void touch_in_parallel(void* base, std::size_t bytes, void (*pin)(void*), void* context) {
  constexpr std::size_t most_threads = 16, small_page = 4096;
  std::atomic<std::size_t> next{0};
  const auto touch = [&] {
    for (std::size_t start = 0; (start = next.fetch_add(zone)) < bytes;) {
      for (std::size_t at = start; at < std::min(start + zone, bytes); at += small_page)
        static_cast<volatile char*>(base)[at] = 0;
    }
  };
  const std::size_t wanted =
      std::min({most_threads, std::size_t{std::thread::hardware_concurrency()}, bytes / zone});
  std::vector<std::thread> threads;
  try {
    while (wanted > 1 && threads.size() < wanted) threads.emplace_back(touch);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): fewer threads only take longer.
  }
  pin(context);
  next = bytes;
  for (std::thread& thread : threads) thread.join();
}

}  // namespace detail
CUPOOL_END_NAMESPACE
