// The simulated driver's entry points for memory pools.
#include <simulator/entry_point.hpp>

namespace cupool::simulator {
namespace {

template <class Call>
CUresult on_pool(world& w, CUmemoryPool handle, Call call) {
  if (const CUresult result = unsafe_call(w)) return result;
  const auto found = w.pools.find(handle);
  return found != w.pools.end() ? call(*found->second) : w.violate("a dead pool handle was used");
}

CUresult pool_create(world& w, CUmemoryPool* handle, const CUmemPoolProps* wanted) {
  if (const CUresult result = unsafe_call(w)) return result;
  if (w.pools.size() >= w.description.most_pools) return CUDA_ERROR_OUT_OF_MEMORY;
  const bool managed = wanted->allocType != CU_MEM_ALLOCATION_TYPE_PINNED;
  const bool anywhere = wanted->location.type == CU_MEM_LOCATION_TYPE_HOST;
  const std::vector<int>& refused = w.description.refused_nodes;
  if ((managed && wanted->maxSize != 0) ||
      (anywhere && wanted->usage != 0 && !w.description.host_decompression) ||
      ((managed || anywhere) && (w.description.driver_version < 13000 || wanted->handleTypes != 0)) ||
      (wanted->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA &&
       (wanted->location.id < 0 || std::count(refused.begin(), refused.end(), wanted->location.id) != 0))) {
    return CUDA_ERROR_INVALID_VALUE;
  }
  auto pool = std::make_shared<memory_pool>(*wanted, ++w.serial, w.description.host_pages);
  *handle = w.new_handle<CUmemoryPool>();
  if (!w.dead_pools.empty()) {
    std::tie(*handle, pool->access) = w.dead_pools.back();
    w.dead_pools.pop_back();
  }
  if (pool->on_device()) pool->access.set(wanted->location.id, CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  w.pools[*handle] = pool;
  return ok;
}

CUresult pool_destroy(world& w, CUmemoryPool handle) {
  return on_pool(w, handle, [&](memory_pool& pool) {
    pool.access.set(pool.properties.location.id, CU_MEM_ACCESS_FLAGS_PROT_NONE);
    w.dead_pools.emplace_back(handle, pool.on_device() ? pool.access : access_list{});
    if (pool.last_free_at > w.now) w.violate("a pool was destroyed before its frees had ended, which leaks");
    w.pools.erase(handle);
    return ok;
  });
}

CUresult pool_set_access(world& w, CUmemoryPool handle, const CUmemAccessDesc* wanted,
                         std::size_t /*count*/) {
  return on_pool(w, handle, [&](memory_pool& pool) {
    const int device = wanted->location.id;
    if (!is_device(w, device)) return CUDA_ERROR_INVALID_DEVICE;
    if (wanted->flags != CU_MEM_ACCESS_FLAGS_PROT_READWRITE && pool.on_device() &&
        pool.properties.location.id == device)
      return CUDA_ERROR_INVALID_DEVICE;
    if (wanted->flags == CU_MEM_ACCESS_FLAGS_PROT_READ && !pool.on_device()) return CUDA_ERROR_NOT_SUPPORTED;
    pool.access.set(device, wanted->flags);
    return ok;
  });
}

CUresult pool_allocate(world& w, CUdeviceptr* address, std::size_t bytes, CUmemoryPool handle, CUstream on) {
  return on_pool(w, handle, [&](memory_pool& pool) {
    return queue_on(w, on, [&](stream& target) {
      const int device = pool.properties.location.id;
      const auto allocate = [&] {
        return pool.allocate(bytes, *target.own, target.before, w.now,
                             pool.on_device() ? w.free_memory(device) + pool.reserved() : SIZE_MAX);
      };
      *address = allocate();
      if (*address == 0 && pool.on_device() &&
          w.find_room(device, bytes - std::min(bytes, pool.idle_bytes()), &pool))
        *address = allocate();
      if (*address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
      w.allocations[*address] = {*address + bytes, w.pools[handle]};
      const work allocated = w.enqueue(target);
      if (w.description.check_order && !pool.is_out_of_reach())
        w.memory.assign({*address, *address + bytes}, {allocated, {}, {}});
      return ok;
    });
  });
}

CUresult pool_free(world& w, CUdeviceptr address, CUstream on) {
  if (const CUresult result = unsafe_call(w)) return result;
  return queue_on(w, on, [&](stream& target) {
    const auto found = w.allocations.find(address);
    if (found == w.allocations.end() ||
        (!found->second.pool && found->second.memory != allocation::kind::device))
      return w.violate("the driver was asked to free what it had not allocated");
    const range where{address, found->second.end};
    if (!w.is_ordered(where, target.before)) w.violate("memory went back to the driver ahead of work on it");
    if (w.is_used_by_a_graph(where)) w.violate("memory of a graph went back to the driver");
    if (!found->second.pool) return w.end_plain_allocation(found), ok;  // It takes cudaMalloc's memory too.
    w.memory.clear(where);
    w.graph_memory.clear(where);
    const work freed = target.last_free = w.enqueue(target);
    found->second.pool->free(where, freed, target.before.ends_at);
    w.allocations.erase(found);
    return ok;
  });
}

}  // namespace

void define_pools(const detail::driver_api& api) {
  define(api.pool_create, fails::with_the_gpu, calling<pool_create>);
  define(api.pool_destroy, fails::never, calling<pool_destroy>);
  define(api.pool_trim, fails::with_the_gpu, [](world& w, CUmemoryPool handle, std::size_t keep) {
    return on_pool(w, handle, [&](memory_pool& pool) { return pool.trim(keep), ok; });
  });
  define(api.pool_attribute, fails::when_told,
         [](world& w, CUmemoryPool handle, CUmemPool_attribute which, void* out) {
           return on_pool(w, handle, [&](memory_pool& pool) {
             if (which > CU_MEMPOOL_ATTR_USED_MEM_HIGH) return CUDA_ERROR_INVALID_VALUE;
             return which < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
                        ? answer(static_cast<int*>(out), pool.attributes.at(which))
                        : answer(static_cast<cuuint64_t*>(out), pool.attributes.at(which));
           });
         });
  define(api.pool_set_attribute, fails::when_told,
         [](world& w, CUmemoryPool handle, CUmemPool_attribute which, void* in) {
           return on_pool(w, handle, [&](memory_pool& pool) {
             if (which < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD)
               return answer(&pool.attributes.at(which), *static_cast<int*>(in));
             return answer(&pool.attributes.at(which), *static_cast<cuuint64_t*>(in));
           });
         });
  define(api.pool_access, fails::when_told,
         [](world& w, CUmemAccess_flags* out, CUmemoryPool handle, CUmemLocation* where) {
           return on_pool(w, handle,
                          [&](memory_pool& pool) { return answer(out, pool.access.of(where->id)); });
         });
  define(api.pool_set_access, fails::when_told, calling<pool_set_access>);
  define(api.pool_allocate, fails::with_the_gpu, calling<pool_allocate>);
  define(api.pool_free, fails::with_the_gpu, calling<pool_free>);
}

}  // namespace cupool::simulator
