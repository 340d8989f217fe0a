// For callers that hold a lock, such as the GIL, which is too dear to drop for a hit and must be dropped for
// anything that can block. They pass a function object that runs such work.
#pragma once

#include <src/pool/access.hpp>

namespace cupool::python {

using detail::memory_kind;
using detail::pool_access;

inline std::uintptr_t address_of(const void* pointer) noexcept {
  return reinterpret_cast<std::uintptr_t>(pointer);
}
inline void* pointer_to(std::uintptr_t address) noexcept { return reinterpret_cast<void*>(address); }

/// For callers that hold none.
struct as_it_is {
  template <class Work>
  decltype(auto) operator()(Work&& work) const {
    return std::forward<Work>(work)();
  }
};

/// A null stream means the synchronous call.
template <class Blocking>
void* allocate_from(const pool_access& pool, CUstream stream, std::size_t bytes, Blocking blocking) {
  void* const hit = pool.try_hit(stream, bytes);
  return hit != nullptr ? hit : blocking([&] { return pool.allocate(stream, bytes); });
}

template <class Blocking>
void deallocate_to(const pool_access& pool, CUstream stream, void* pointer, std::size_t bytes,
                   Blocking blocking) noexcept {
  if (!pool.try_deallocate(stream, pointer)) blocking([&] { pool.deallocate(stream, pointer, bytes); });
}

}  // namespace cupool::python
