// The simulated driver's entry points for plain allocations. As on the GPU, a free waits for all work, and
// breaks a capture only in a mode that is not relaxed.
#include <simulator/entry_point.hpp>
#include <utility>

namespace cupool::simulator {
namespace {

using kind = allocation::kind;

CUresult check_call(world& w) {
  const CUresult status = w.context_status();
  return status != ok ? status : unsafe_call(w);
}

/// Device allocations lie side by side, so that a block which spans two is noticed.
CUresult allocate(world& w, CUdeviceptr* base, std::size_t bytes, kind memory) {
  if (const CUresult result = check_call(w)) return result;
  if (memory == kind::device) {
    if (!w.find_room(w.current()->index, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
    w.plain_bytes[w.current()->index] += bytes;
    *base = std::exchange(w.next_plain, w.next_plain + (bytes + 511) / 512 * 512);
  } else {
    void* const mapped =
        mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (mapped == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
    *base = reinterpret_cast<CUdeviceptr>(mapped);
  }
  w.allocations[*base] = {*base + bytes, nullptr, memory, w.current()};
  return ok;
}

CUresult release(world& w, CUdeviceptr base, kind one, kind other) {
  if (const CUresult result = check_call(w)) return result;
  const auto found = w.allocations.find(base);
  if (found == w.allocations.end() || found->second.pool ||
      (found->second.memory != one && found->second.memory != other))
    return w.violate("the driver was asked to free what it had not allocated in that way");
  const range where{base, found->second.end};
  w.wait_for(*found->second.owner);
  if (!w.is_ordered(where, clock{})) w.violate("memory went back to the driver ahead of work on it");
  if (w.is_used_by_a_graph(where)) w.violate("memory of a graph went back to the driver");
  w.end_plain_allocation(found);
  return ok;
}

CUresult register_host(world& w, void* pointer, std::size_t bytes, unsigned /*flags*/) {
  if (const CUresult result = check_call(w)) return result;
  if (!w.current()->description.registered_memory) return CUDA_ERROR_NOT_SUPPORTED;
  const range where = range::of(pointer, bytes);
  const auto node = w.preferred_nodes.extract(where.begin);
  w.allocations[where.begin] = {where.end, nullptr, kind::registered, w.current(), node ? node.mapped() : -1};
  return ok;
}

}  // namespace

void define_plain(const detail::driver_api& api) {
  define(api.device_allocate, fails::with_the_gpu,
         [](world& w, CUdeviceptr* out, std::size_t bytes) { return allocate(w, out, bytes, kind::device); });
  define(api.managed_allocate, fails::with_the_gpu,
         [](world& w, CUdeviceptr* out, std::size_t bytes, unsigned) {
           return allocate(w, out, bytes, kind::managed);
         });
  define(api.host_allocate, fails::with_the_gpu, [](world& w, void** out, std::size_t bytes, unsigned) {
    CUdeviceptr base = 0;
    const CUresult result = allocate(w, &base, bytes, kind::host);
    *out = reinterpret_cast<void*>(base);
    return result;
  });
  define(api.managed_advise, fails::with_the_gpu,
         [](world& w, CUdeviceptr base, std::size_t, CUmem_advise, CUmemLocation where) {
           return answer(&w.allocations.at(base).preferred, where.id);
         });
  define(api.host_register, fails::with_the_gpu, calling<register_host>);
  define(api.device_free, fails::with_the_gpu,
         [](world& w, CUdeviceptr base) { return release(w, base, kind::device, kind::managed); });
  define(api.host_free, fails::with_the_gpu, [](world& w, void* base) {
    return release(w, reinterpret_cast<CUdeviceptr>(base), kind::host, kind::host);
  });
  define(api.host_unregister, fails::with_the_gpu, [](world& w, void* base) {
    return release(w, reinterpret_cast<CUdeviceptr>(base), kind::registered, kind::registered);
  });
  define(api.enable_peer, fails::when_told, [](world& w, CUcontext owner, unsigned) {
    const bool is_new = w.current()->reaches.insert(reinterpret_cast<context*>(owner)->index).second;
    return is_new ? ok : CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED;
  });
}

}  // namespace cupool::simulator
