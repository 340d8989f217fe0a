#pragma once

#include <cstddef>
#include <cupool/detail/base/abi.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

inline constexpr std::size_t max_metadata_size = 1024;

/// The most buffers that one direction of a channel can have out at once.
inline constexpr std::size_t max_outstanding = 16384;

/// The largest block that can be shared. An allocation of 5,216 MiB arrives intact, and one of 5,280 MiB
/// crashes the importer inside the driver.
inline constexpr std::size_t max_block_size = std::size_t{4} << 30;

}  // namespace ipc
CUPOOL_END_NAMESPACE
