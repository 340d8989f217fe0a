// Between the engine's values and PyTorch's.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>
#include <torch/headeronly/version.h>

#include "engine.hpp"

/// Whether PyTorch is that minor release of version 2, or later.
#define CUPOOL_TORCH_FROM(minor) (TORCH_VERSION_MINOR >= (minor))

namespace cupool::python {

namespace theirs = c10::cuda::CUDACachingAllocator;

/// The id of a stream that PyTorch has only wrapped is its handle.
inline torch_stream convert(c10::cuda::CUDAStream stream) {
  cudaStream_t handle = stream.stream();
  return {handle, stream.device_index(),
          handle == nullptr || stream.id() != reinterpret_cast<c10::StreamId>(handle)};
}

/// A thread-local variable's destructor can free a tensor after PyTorch's own variables have ended. The
/// marker here is made after those, and so ends before them.
inline std::optional<torch_stream> current_stream(int device) {
  thread_local bool ended = false;
  if (ended) return std::nullopt;
  const torch_stream result = convert(c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device)));
  struct marker {
    ~marker() { ended = true; }
  };
  [[maybe_unused]] thread_local const marker at_end;
  return result;
}

inline c10::CachingAllocator::Stat convert(const counter& value) noexcept {
  return {value.current, value.peak, value.added, value.removed};
}

inline c10::CachingAllocator::StatArray convert(const counters& value) noexcept {
  return {convert(value.all), convert(value.small), convert(value.large)};
}

inline std::shared_ptr<c10::GatheredContext> convert(const call_site& site) noexcept {
  return std::static_pointer_cast<c10::GatheredContext>(site);
}

inline theirs::DeviceStats convert(const figures& value) {
  theirs::DeviceStats result;
  result.allocation = convert(value.live_blocks);
  result.allocated_bytes = convert(value.live_bytes);
  result.requested_bytes = convert(value.requested_bytes);
  result.active = convert(value.active_blocks);
  result.active_bytes = convert(value.active_bytes);
  result.segment = convert(value.segments);
  result.reserved_bytes = convert(value.reserved_bytes);
  result.inactive_split = convert(value.scraps);
  result.inactive_split_bytes = convert(value.scrap_bytes);
  result.num_device_alloc = value.acquisitions.added;
  result.num_device_free = value.acquisitions.removed;
  result.num_alloc_retries = value.retries;
  result.num_ooms = value.failures;
  result.num_sync_all_streams = value.device_waits;
  result.max_split_size = -1;  // No block is too large to split.
#if CUPOOL_TORCH_FROM(13)
  for (const auto& [pool, reserved] : value.reserved_by_pool)
    result.reserved_bytes_by_private_pools[pool] = convert(reserved);
#endif
  return result;
}

inline theirs::SegmentInfo convert(const segment_report& value, int device) {
  theirs::SegmentInfo result;
  result.device = static_cast<c10::DeviceIndex>(device);
  result.registration_counter = value.serial;
  result.address = value.address;
  result.total_size = value.size;
  result.stream = value.label.stream;
  result.is_large = !value.label.small;
  result.is_expandable = !value.label.fixed;
  result.owner_private_pool_id = value.label.pool;
  for (const block_report& block : value.blocks) {
    theirs::BlockInfo& info = result.blocks.emplace_back();
    info.size = block.size;
    info.requested_size = block.requested;
    info.allocated = block.state == block_report::status::live;
    info.active = block.state != block_report::status::free;
    info.context_when_allocated = convert(block.site);
    result.allocated_size += info.allocated ? block.size : 0;
    result.active_size += info.active ? block.size : 0;
    result.requested_size += block.requested;
    if (result.context_when_allocated == nullptr) result.context_when_allocated = info.context_when_allocated;
  }
  return result;
}

/// NCCL registers and deregisters at the first of each pair, and ignores the second.
inline theirs::TraceEntry::Action action_of(const event& value) noexcept {
  using entry = theirs::TraceEntry;
  switch (value.what) {
    case event::kind::allocated:
      return entry::ALLOC;
    case event::kind::free_requested:
      return entry::FREE_REQUESTED;
    case event::kind::free_completed:
      return entry::FREE_COMPLETED;
    case event::kind::segment_added:
      return value.label.fixed ? entry::SEGMENT_ALLOC : entry::SEGMENT_MAP;
    case event::kind::segment_removed:
      return value.label.fixed ? entry::SEGMENT_FREE : entry::SEGMENT_UNMAP;
    case event::kind::snapshot:
      break;
  }
  return entry::SNAPSHOT;
}

}  // namespace cupool::python
