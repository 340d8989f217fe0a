#include "replay.hpp"

#include <algorithm>
#include <chrono>
#include <cstdlib>
#include <memory>
#include <simulator/machine.hpp>
#include <unordered_map>
#include <utility>

#include "allocators.hpp"
#include "sampling.hpp"

namespace cupool::replay {
namespace {

/// One pass over a trace, in steps. Only the steps are timed, so the caller can look at the pool between
/// them.
template <class Allocator>
class pass {
 public:
  pass(const trace& trace, const stream_set& streams, Allocator& allocator, progress& progress)
      : trace_(trace), streams_(streams), allocator_(allocator), progress_(progress), blocks_(trace.slots) {
    result_.allocator = Allocator::name;
  }

  /// Replays the events before `end`. False if memory ran out.
  bool advance_to(std::size_t end) {
    constexpr std::size_t events_between_reports = 1U << 14U;
    while (result_.fitted && result_.events < end) {
      const auto start = std::chrono::steady_clock::now();
      replay(std::min(end, result_.events + events_between_reports));
      result_.seconds += std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
      progress_.update("replaying through " + result_.allocator, result_.events,
                       static_cast<double>(result_.events) / static_cast<double>(trace_.events.size()));
    }
    return result_.fitted;
  }

  /// Replays the rest, takes the figures, and then frees what the trace left.
  measurement finish() {
    advance_to(trace_.events.size());
    const pool_statistics statistics = allocator_.statistics();
    result_.reserved_peak = statistics.peak_reserved_bytes;
    result_.driver_calls = statistics.driver_calls;
    for (const live_block& block : blocks_) {
      if (block.pointer == nullptr) continue;
      const event& allocation = trace_.events[block.event];
      allocator_.free(streams_.of(allocation), block.pointer, allocation.bytes);
    }
    detail::synchronize_context();
    return result_;
  }

  [[nodiscard]] sample look() const {
    const pool_statistics statistics = allocator_.statistics();
    return {std::max<std::size_t>(result_.events, 1) - 1, live_, statistics.cached_bytes,
            statistics.reserved_bytes};
  }

  [[nodiscard]] memory_map draw_map() const {
    std::unordered_map<void*, std::size_t> events;
    for (const live_block& block : blocks_) events[block.pointer] = block.event;
    const auto names = streams_.names();
    memory_map map{look(), {}};
    for (const segment_info& segment : allocator_.snapshot().segments) {
      const std::string stream = segment.owner == segment_owner::none ? "none" : names.at(segment.stream);
      auto& blocks = map.segments.emplace_back(mapped_segment{segment.size, stream, {}}).blocks;
      for (const block_info& block : segment.blocks) {
        blocks.push_back({block.size, std::nullopt, block.state == block_state::pending});
        if (block.state == block_state::live) blocks.back().event = events.at(block.address);
      }
    }
    return map;
  }

 private:
  struct live_block {
    void* pointer = nullptr;
    std::size_t event = 0;
  };

  void note_overflow() {
    if (!allocator_.has_just_overflowed()) return;
    ++result_.overflowed;
    result_.host_peak = std::max<std::uint64_t>(result_.host_peak, allocator_.statistics().host_bytes);
  }

  void replay(std::size_t end) {
    try {
      for (std::size_t& next = result_.events; next < end; ++next) {
        const event& step = trace_.events[next];
        live_block& block = blocks_[step.slot];
        if (step.is_free) {
          allocator_.free(streams_.of(step), std::exchange(block.pointer, nullptr), step.bytes);
          live_ -= step.bytes;
        } else {
          block = {allocator_.allocate(streams_.of(step), step.bytes), next};
          live_ += step.bytes;
          result_.live_peak = std::max(result_.live_peak, live_);
          note_overflow();
        }
      }
    } catch (const out_of_memory&) {
      result_.fitted = false;
    }
  }

  const trace& trace_;
  const stream_set& streams_;
  Allocator& allocator_;
  progress& progress_;
  std::vector<live_block> blocks_;
  std::uint64_t live_ = 0;
  measurement result_;
};

std::shared_ptr<memory_pool_base> make_pool(const options& options, bool cache, backing source) {
  memory_pool_properties properties;
  properties.initial_pool_size = options.initial_pool_size;
  properties.release_threshold = options.release_threshold;
  properties.max_pool_size = options.max_pool_size;
  properties.cache = cache;
  properties.backing = source;
  if (cache && source != backing::driver_pool) properties.overflow_size = options.overflow_size;
  if (options.shareable) properties.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  if (options.pool == memory_kind::pinned) return std::make_shared<pinned_memory_pool>(properties);
  if (options.pool == memory_kind::managed) return std::make_shared<managed_memory_pool>(properties);
  return std::make_shared<device_memory_pool>(properties);
}

/// A process's first allocation starts up parts of the driver. Neither allocator should pay for that.
void warm_driver(const options& options) {
  const auto pool = make_pool(options, options.cache, backing::driver_pool);
  driver_allocator allocator{*pool};
  allocator.free(nullptr, allocator.allocate(nullptr, 1), 1);
  detail::synchronize_context();
  pool->trim_to(0);
}

/// `watch` may step through the first pass.
template <class Allocator, class Watch>
measurement measure(const trace& trace, const options& options, progress& progress, Watch watch) {
  const stream_set streams{trace};
  const auto pool = make_pool(options, Allocator::can_cache && options.cache,
                              Allocator::can_cache ? options.backing : backing::driver_pool);
  Allocator allocator{*pool};
  pass first{trace, streams, allocator, progress};
  watch(first, *pool);
  measurement result = first.finish();
  if (result.fitted && !options.simulate) {
    const measurement second = pass{trace, streams, allocator, progress}.finish();
    if (second.fitted) result.warm_seconds = second.seconds;
  }
  pool->trim_to(0);
  return result;
}

void watch_for_report(pass<cupool_allocator>& pass, const trace& trace, outcome& outcome) {
  for (const std::size_t event : events_to_sample(trace)) {
    const bool fitted = pass.advance_to(event + 1);
    outcome.samples.push_back(pass.look());
    if (event == trace.peak_event || !fitted) outcome.map = pass.draw_map();
    if (!fitted) return;
  }
}

/// Large enough that the only limit is the pool's.
simulator::machine_description roomy_machine() {
  simulator::machine_description machine;
  machine.gpus[0].memory = std::size_t{4} << 40U;
  machine.host_room = machine.gpus[0].memory;
  machine.check_order = false;
  machine.host_pages = false;
  return machine;
}

void load_system_driver() {
  try {
    detail::load_driver();
  } catch (const cuda_error& error) {
    throw std::runtime_error(std::string{error.what()} + ". --simulate needs no GPU");
  }
}

}  // namespace

outcome run(const trace& trace, const options& options, progress& progress) {
  // The traced job's shell may still have these set. The first would rename the trace.
  ::unsetenv("CUPOOL_TRACE");
  ::unsetenv("CUPOOL_CACHE");
  ::unsetenv("CUPOOL_OVERFLOW_SIZE");
  std::optional<simulator::machine> simulation;
  if (options.simulate) {
    simulation.emplace(roomy_machine());
  } else {
    load_system_driver();
  }
  const int device = options.simulate ? 0 : options.device;
  detail::require_device(device, "replay on device " + std::to_string(device));
  const detail::context_guard context{detail::retain_primary_context(device)};

  outcome result;
  if (!options.simulate) {
    result.gpu = detail::device_name(device);
    warm_driver(options);
  }
  result.cupool =
      measure<cupool_allocator>(trace, options, progress, [&](auto& pass, const memory_pool_base& pool) {
        result.backing_in_effect = pool.backing();
        if (!options.report_path.empty()) watch_for_report(pass, trace, result);
      });
  result.baseline = measure<driver_allocator>(trace, options, progress, [](auto&, auto&) {});
  return result;
}

}  // namespace cupool::replay
