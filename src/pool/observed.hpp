// Telling the process's observer of an allocation.
#pragma once

#include <cupool/errors.hpp>

#include "../base/observer.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Runs `allocate`. A null result is no event.
template <class Allocate>
void* observed(std::uint64_t pool, std::size_t bytes, CUstream stream, block_tag tag, Allocate allocate) {
  allocation_observer* const observer = process().observer;
  try {
    void* const found = allocate();
    if (observer != nullptr && found != nullptr) observer->allocated(pool, found, bytes, stream, tag);
    return found;
  } catch (const out_of_memory&) {
    if (observer != nullptr) observer->failed(pool, bytes, stream, tag);
    throw;
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
