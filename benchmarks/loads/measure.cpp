#include "measure.hpp"

#include "marked_block.hpp"
#include "watchdog.hpp"

namespace cupool::loads {
namespace {

/// What an allocator may have in a shortage. It is below the query server's peak of live memory.
constexpr std::size_t scarce_bytes = 4096 * mebibyte;
/// Enough to fill the card before a run, and to give all memory back after it.
constexpr seconds grace{8};

/// Takes all of the card's free memory but `left`.
std::shared_ptr<void> ballast(std::size_t left) {
  std::size_t free = 0, total = 0;
  check(cudaMemGetInfo(&free, &total));
  if (free <= left) return nullptr;
  void* block = nullptr;
  check(cudaMalloc(&block, free - left));
  return {block, cudaFree};
}

/// Keeps what a process pays only once out of the slowest call.
void warm_up(const programs::contender& who, const stream_set& streams) {
  const std::unique_ptr<provider> memory = who.make(programs::needs::device_memory);
  for (const cudaStream_t stream : streams) const marked_block block{*memory, stream, mebibyte};
  require_intact_marks();
}

}  // namespace

figures measure(const load& what, const programs::contender& who) {
  const watchdog guard{what.name + "/" + who.name, what.longest + grace};
  const stream_set streams(what.streams);
  warm_up(who, streams);
  check(cudaDeviceSynchronize());  // So that the ballast sees what earlier pools have given back.
  const std::shared_ptr<void> taken = what.short_by == shortage::full_card ? ballast(scarce_bytes) : nullptr;
  const std::unique_ptr<provider> memory = what.short_by == shortage::limit
                                               ? who.make_limited({scarce_bytes})
                                               : who.make(programs::needs::device_memory);
  figures result = what.run(*memory, streams);
  require_intact_marks();
  result["peak_mib"] = in_mebibytes(memory->peak_device_bytes());
  return result;
}

}  // namespace cupool::loads
