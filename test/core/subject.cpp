#include <core/subject.hpp>
#include <src/backing/native_creation.hpp>
#include <src/pool/registry.hpp>

namespace cupool::test {
namespace {

detail::sliced_resource make_resource(variant which, memory_pool_properties properties) {
  using detail::sliced_resource;
  properties.cache = which.cache;
  properties.backing = which.backing;
  if (which.memory == kind::device)
    return sliced_resource{device_memory_resource{device_memory_pool{properties}}};
  if (which.memory == kind::pinned)
    return sliced_resource{pinned_memory_resource{pinned_memory_pool{properties}}};
  return sliced_resource{managed_memory_resource{managed_memory_pool{properties}}};
}

}  // namespace

std::string variant::name() const {
  return std::string{name_of(memory)} + (cache ? ", cached" : ", uncached") +
         (backing == backing::pages   ? ", on pages"
          : backing == backing::plain ? ", plain"
                                      : "");
}

subject::subject(variant which, memory_pool_properties properties)
    : resource_{make_resource(which, properties)} {}

subject subject::over(cudaMemPool_t native) {
  return subject{detail::sliced_resource{device_memory_resource{native}}};
}

void* subject::allocate(CUstream stream, std::size_t bytes, std::size_t alignment) const {
  return stream != nullptr ? resource_.allocate(stream, bytes, alignment)
                           : resource_.allocate_sync(bytes, alignment);
}

void* subject::try_allocate(CUstream stream, std::size_t bytes) const {
  return detail::try_allocate_in_pool(detail::ref_of(pool()), scope_of(resource_).tag(), stream, bytes,
                                      default_alignment);
}

void subject::free(CUstream stream, void* pointer) const noexcept {
  stream != nullptr ? resource_.deallocate(stream, pointer, 0) : resource_.deallocate_sync(pointer, 0);
}

bool subject::resize(CUstream stream, void*& pointer, std::size_t old_bytes, std::size_t bytes) const {
  return detail::resize_in_pool(detail::ref_of(pool()), scope_of(resource_).tag(), stream, pointer, old_bytes,
                                bytes);
}

void subject::record_stream(const void* pointer, CUstream stream) const {
  resource_.record_stream(pointer, stream);
}
void subject::record_use(const void* pointer, CUstream stream) const {
  resource_.record_use(pointer, stream);
}
void subject::trim(std::size_t keep) const { pool().trim_to(keep); }
pool_statistics subject::statistics() const { return pool().statistics(); }

void subject::earn_allowance(CUstream stream) const {
  for (int i = 0; i < 100; ++i) free(stream, allocate(stream, 256));
}

void subject::earn_batches(CUstream owner, CUstream user) const {
  for (int i = 0; i < 100; ++i) free(user, allocate(owner, 256));
}

bool subject::drains() const {
  trim();
  const pool_statistics now = statistics();
  return now.live_bytes == 0 && now.cached_bytes == 0 && now.reserved_bytes == 0;
}

std::string subject::inconsistency() const {
  const pool_snapshot snapshot = pool().snapshot();
  std::size_t live = 0;
  for (const segment_info& segment : snapshot.segments) {
    const auto base = reinterpret_cast<std::uintptr_t>(segment.address);
    const block_info* previous = nullptr;
    std::uintptr_t end = base;
    for (const block_info& block : segment.blocks) {
      const auto address = reinterpret_cast<std::uintptr_t>(block.address);
      if (previous != nullptr && address != end) return "blocks overlap or leave a gap";
      if (previous != nullptr && previous->state == block_state::free && block.state == block_state::free) {
        return "two free blocks were not merged";
      }
      end = address + block.size;
      if (block.size == 0 || address < base || end > base + segment.size)
        return "a block is outside its segment";
      if (block.state == block_state::live) live += block.size;
      previous = &block;
    }
    if (segment.blocks.size() != 1 && end != base + segment.size) return "a segment's end is lost";
  }
  return live == statistics().live_bytes ? "" : "live_bytes is not the sum of the live blocks";
}

bool no_pool_is_ending() {
  detail::pool_registry& all = detail::registry();
  const detail::mutex_lock lock{all.lock};
  return all.ended.empty();
}

void finish_ending_pools() { detail::sweep_ended_pools(detail::waiting::allowed); }

CUmemoryPool create_driver_pool() {
  detail::load_driver();
  return detail::create_at(kind::device, location::device(0), 0, {}, "").handle;
}

}  // namespace cupool::test
