// Objects of which a process has one, however its libraries were linked and loaded.
#pragma once

#include <atomic>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

CUPOOL_API void* find_or_make(const char* name, void* (*make)()) noexcept;

/// Keeps `dlclose` from unloading the library that has `address`.
CUPOOL_API void keep_loaded(const void* address) noexcept;

/// The process's objects keep callbacks into the libraries that use them.
CUPOOL_HIDDEN inline std::atomic<bool> this_library_is_kept{false};

/// Null until this library has asked for `process_wide<T>`.
template <class T>
CUPOOL_HIDDEN inline std::atomic<T*> known_here{nullptr};

template <class T>
CUPOOL_HIDDEN CUPOOL_NOINLINE T& get_to_know() noexcept {
  if (!this_library_is_kept) keep_loaded(&this_library_is_kept);
  this_library_is_kept = true;
  // NOLINTNEXTLINE(bugprone-unhandled-exception-at-new): see `process_wide`.
  void* const object = find_or_make(T::process_wide_name, []() -> void* { return new T; });
  return *(known_here<T> = static_cast<T*>(object));
}

/// Made at first use and never destroyed, so that it outlives every global. A library's first call takes the
/// loader's locks, so it must hold none of cupool's. Frees call this and cannot fail, so the process ends if
/// the host has no memory left for the object.
template <class T>
CUPOOL_INLINE T& process_wide() noexcept {
  T* const known = known_here<T>.load(std::memory_order_acquire);
  return CUPOOL_LIKELY(known != nullptr) ? *known : get_to_know<T>();
}

}  // namespace detail
CUPOOL_END_NAMESPACE
