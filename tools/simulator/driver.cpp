// The simulated driver's entry points. test/core/driver_behaviour.cpp holds them to the real ones.
#include <algorithm>
#include <cupool/detail/driver/api.hpp>
#include <simulator/world.hpp>
#include <thread>

namespace cupool::simulator {
namespace {

constexpr CUresult ok = CUDA_SUCCESS;

gpu* gpu_of(CUcontext context) { return reinterpret_cast<gpu*>(context); }
CUcontext context_of(gpu* device) { return reinterpret_cast<CUcontext>(device); }
bool is_device(const world& w, int device) { return device >= 0 && device < static_cast<int>(w.gpus.size()); }

template <class Out, class Value>
CUresult answer(Out* out, Value value) {
  *out = static_cast<Out>(value);
  return ok;
}

/// For the calls that a global-mode capture forbids on any thread that is not relaxed.
CUresult unsafe_call(world& w) {
  const bool broke = w.this_thread().mode != CU_STREAM_CAPTURE_MODE_RELAXED && w.invalidate_captures();
  return broke ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : ok;
}

bool legacy_is_blocked(world& w, CUstream handle, bool invalidate) {
  const auto capturing = [](const std::shared_ptr<graph>& item) { return item->capturing; };
  if (handle != nullptr && handle != CU_STREAM_LEGACY) return false;
  if (std::none_of(w.graphs.begin(), w.graphs.end(), capturing)) return false;
  bool blocked = false;
  w.for_each_stream([&](stream& other) {
    if (!other.capture || !other.blocking || other.device != w.current()) return;
    blocked = true;
    if (invalidate) other.capture->invalidated = true;
  });
  return blocked;
}

/// Runs `call` on a stream that does not capture. cupool has no business making it on one that does.
template <class Call>
CUresult on_ordinary(world& w, CUstream handle, Call call) {
  stream* found = nullptr;
  if (const CUresult result = w.find(handle, found)) return result;
  if (legacy_is_blocked(w, handle, true)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!found->capture) return call(*found);
  found->capture->invalidated = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

template <class Call>
CUresult on_event(world& w, CUevent handle, Call call) {
  const auto found = w.events.find(handle);
  return found != w.events.end() ? call(found->second) : w.violate("a dead event handle was used");
}

template <class Call>
CUresult on_pool(world& w, CUmemoryPool handle, Call call) {
  if (const CUresult result = unsafe_call(w)) return result;
  const auto found = w.pools.find(handle);
  return found != w.pools.end() ? call(*found->second) : w.violate("a dead pool handle was used");
}

CUresult device_attribute(world& w, int* value, CUdevice_attribute attribute, CUdevice device) {
  if (!is_device(w, device)) return CUDA_ERROR_INVALID_DEVICE;
  const gpu_description& described = w.gpus[device].description;
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return answer(value, described.memory_pools);
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
      return answer(value, described.concurrent_managed_access);
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
      return answer(value, described.numa_node);
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES:
      return answer(value, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    default:
      return answer(value, 0);
  }
}

CUresult capture_info(world& w, CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                      CUgraph* captured, const CUgraphNode** nodes, const CUgraphEdgeData** /*edges*/,
                      std::size_t* count) {
  stream* found = nullptr;
  if (const CUresult result = w.find(handle, found)) return result;
  if (legacy_is_blocked(w, handle, false)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!found->capture) return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
  if (found->capture->invalidated) return answer(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  if (id != nullptr) {
    *id = found->capture->capture_id;
    *captured = reinterpret_cast<CUgraph>(found->capture.get());
    *nodes = found->frontier.data();
    *count = found->frontier.size();
  }
  return answer(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult pool_create(world& w, CUmemoryPool* handle, const CUmemPoolProps* wanted) {
  if (const CUresult result = unsafe_call(w)) return result;
  if (w.pools.size() >= w.description.most_pools) return CUDA_ERROR_OUT_OF_MEMORY;
  const bool managed = wanted->allocType != CU_MEM_ALLOCATION_TYPE_PINNED;
  const bool anywhere = wanted->location.type == CU_MEM_LOCATION_TYPE_HOST;
  const std::vector<int>& refused = w.description.refused_nodes;
  if ((managed && wanted->maxSize != 0) ||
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
  if (pool->on_device()) pool->access.insert(wanted->location.id);
  w.pools[*handle] = pool;
  return ok;
}

CUresult pool_destroy(world& w, CUmemoryPool handle) {
  return on_pool(w, handle, [&](memory_pool& pool) {
    pool.access.erase(pool.properties.location.id);
    w.dead_pools.emplace_back(handle, pool.on_device() ? pool.access : std::set<int>{});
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
    if (wanted->flags != CU_MEM_ACCESS_FLAGS_PROT_NONE) {
      pool.access.insert(device);
      return ok;
    }
    if (pool.on_device() && pool.properties.location.id == device) return CUDA_ERROR_INVALID_DEVICE;
    pool.access.erase(device);
    return ok;
  });
}

CUresult pool_allocate(world& w, CUdeviceptr* address, std::size_t bytes, CUmemoryPool handle, CUstream on) {
  if (on == CU_STREAM_PER_THREAD) w.violate("a pool call on a per-thread stream can hang its thread's exit");
  return on_pool(w, handle, [&](memory_pool& pool) {
    return on_ordinary(w, on, [&](stream& target) {
      std::size_t limit = SIZE_MAX;
      if (pool.on_device()) {
        limit = w.gpus[pool.properties.location.id].description.memory;
        for (const auto& [unused, other] : w.pools) {
          const bool competes =
              other->on_device() && other->properties.location.id == pool.properties.location.id;
          if (competes && other.get() != &pool) limit -= other->reserved();
        }
      }
      *address = pool.allocate(bytes, target.before, w.now, limit);
      if (*address == 0) return CUDA_ERROR_OUT_OF_MEMORY;
      w.allocations[*address] = {*address + bytes, w.pools[handle]};
      const work allocated = w.enqueue(target);
      if (w.description.check_order) w.memory.assign({*address, *address + bytes}, {allocated, {}, {}});
      return ok;
    });
  });
}

CUresult pool_free(world& w, CUdeviceptr address, CUstream on) {
  if (on == CU_STREAM_PER_THREAD) w.violate("a pool call on a per-thread stream can hang its thread's exit");
  if (const CUresult result = unsafe_call(w)) return result;
  return on_ordinary(w, on, [&](stream& target) {
    const auto found = w.allocations.find(address);
    if (found == w.allocations.end())
      return w.violate("the driver was asked to free what it had not allocated");
    const range where{address, found->second.end};
    if (!w.is_ordered(where, target.before)) w.violate("memory went back to the driver ahead of work on it");
    if (w.is_used_by_a_graph(where)) w.violate("memory of a graph went back to the driver");
    w.memory.clear(where);
    w.graph_memory.clear(where);
    const work freed = w.enqueue(target);
    found->second.pool->free(where, freed, target.before.ends_at);
    w.allocations.erase(found);
    return ok;
  });
}

/// How a call takes part in injected failures.
enum class fails { never, when_told, with_the_gpu };

CUresult injected_failure(world& w, symbol_state& symbol, fails how) {
  ++symbol.calls;
  ++w.calls;
  CUresult error = ok;
  if (how == fails::never) return error;
  if (w.sticky_error && how == fails::with_the_gpu) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (symbol.failures_left > 0) {
    --symbol.failures_left;
    error = symbol.error;
  } else if (w.fail_one_in != 0 && w.calls - w.last_failure > w.fail_spacing &&
             w.random() % std::min<std::uint64_t>(w.fail_one_in, 4 + symbol.calls) == 0) {
    w.last_failure = w.calls;
    error = CUDA_ERROR_UNKNOWN;
  }
  symbol.has_failed = symbol.has_failed || error != ok;
  return error;
}

std::map<std::string, void*>& symbol_table() {
  static std::map<std::string, void*> table;
  return table;
}

/// Makes a plain function of `body`, which gets the locked world first. Each lambda has its own statics here.
template <class... Args, class Body>
void define(const detail::entry_point<Args...>& entry, fails how, Body body) {
  static const Body kept = body;
  static symbol_state* symbol = nullptr;
  static fails kept_how{};
  symbol = &the_world->symbols[entry.symbol];
  kept_how = how;
  CUresult (*const function)(Args...) = [](Args... args) {
    const std::lock_guard lock{the_world->mutex};
    const CUresult error = injected_failure(*the_world, *symbol, kept_how);
    return error != ok ? error : kept(*the_world, args...);
  };
  symbol_table()[entry.symbol] = reinterpret_cast<void*>(function);
}

template <auto Function>
constexpr auto calling = [](world& w, auto... args) { return Function(w, args...); };

void define_devices(const detail::driver_api& api) {
  define(api.init, fails::when_told, [](world&, unsigned) { return ok; });
  define(api.version, fails::when_told,
         [](world& w, int* out) { return answer(out, w.description.driver_version); });
  define(api.error_name, fails::never,
         [](world&, CUresult, const char** out) { return answer(out, nullptr); });
  define(api.device_count, fails::when_told, [](world& w, int* out) { return answer(out, w.gpus.size()); });
  define(api.device_attribute, fails::when_told, calling<device_attribute>);
  define(api.device_can_access_peer, fails::when_told, [](world& w, int* out, CUdevice a, CUdevice b) {
    return answer(out, w.gpus.at(a).description.peer_access && w.gpus.at(b).description.peer_access);
  });
  define(api.primary_retain, fails::when_told, [](world& w, CUcontext* out, CUdevice device) {
    w.activate(w.gpus.at(device));
    return answer(out, context_of(&w.gpus[device]));
  });
  define(api.primary_release, fails::never, [](world&, CUdevice) { return ok; });
  define(api.primary_state, fails::when_told, [](world& w, CUdevice device, unsigned*, int* active) {
    return answer(active, w.gpus.at(device).active);
  });
}

void define_contexts(const detail::driver_api& api) {
  define(api.context_current, fails::when_told,
         [](world& w, CUcontext* out) { return answer(out, context_of(w.current())); });
  define(api.context_device, fails::when_told, [](world& w, CUdevice* out) {
    return w.context_status() != ok ? w.context_status() : answer(out, w.current()->index);
  });
  define(api.context_id, fails::when_told, [](world&, CUcontext context, unsigned long long* out) {
    return gpu_of(context)->active ? answer(out, gpu_of(context)->context_id)
                                   : CUDA_ERROR_CONTEXT_IS_DESTROYED;
  });
  define(api.context_push, fails::when_told, [](world& w, CUcontext context) {
    w.this_thread().contexts.push_back(gpu_of(context));
    return ok;
  });
  define(api.context_pop, fails::never, [](world& w, CUcontext*) {
    w.this_thread().contexts.pop_back();
    return ok;
  });
  define(api.context_synchronize, fails::with_the_gpu, [](world& w) {
    if (const CUresult status = w.context_status()) return status;
    if (w.invalidate_captures()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    w.wait_for(*w.current());
    return ok;
  });
  define(api.exchange_capture_mode, fails::never, [](world& w, CUstreamCaptureMode* mode) {
    std::swap(w.this_thread().mode, *mode);
    return ok;
  });
}

void define_streams(const detail::driver_api& api) {
  define(api.stream_create, fails::with_the_gpu, [](world& w, CUstream* out, unsigned flags) {
    return w.context_status() != ok ? w.context_status()
                                    : answer(out, w.create_stream(flags == CU_STREAM_DEFAULT));
  });
  define(api.stream_destroy, fails::never,
         [](world& w, CUstream handle) { return w.destroy_stream(handle); });
  define(api.stream_id, fails::when_told, [](world& w, CUstream handle, unsigned long long* out) {
    return on_ordinary(w, handle, [&](stream& found) { return answer(out, found.id); });
  });
  define(api.stream_context, fails::when_told, [](world& w, CUstream handle, CUcontext* out) {
    return on_ordinary(w, handle, [&](stream& found) { return answer(out, context_of(found.device)); });
  });
  define(api.stream_query, fails::with_the_gpu, [](world& w, CUstream handle) {
    if (const CUresult result = unsafe_call(w)) return result;
    return on_ordinary(
        w, handle, [&](stream& found) { return found.before.ends_at > w.now ? CUDA_ERROR_NOT_READY : ok; });
  });
  define(api.stream_synchronize, fails::with_the_gpu, [](world& w, CUstream handle) {
    if (const CUresult result = unsafe_call(w)) return result;
    return on_ordinary(w, handle, [&](stream& found) { return w.wait_for(found.before), ok; });
  });
  define(api.stream_wait_event, fails::with_the_gpu,
         [](world& w, CUstream handle, CUevent awaited, unsigned) {
           return on_ordinary(w, handle, [&](stream& found) {
             return on_event(w, awaited, [&](event& point) { return found.before.join(point.before), ok; });
           });
         });
  define(api.stream_is_capturing, fails::with_the_gpu,
         [](world& w, CUstream handle, CUstreamCaptureStatus* out) {
           return capture_info(w, handle, out, nullptr, nullptr, nullptr, nullptr, nullptr);
         });
  define(api.stream_capture_info, fails::with_the_gpu, calling<capture_info>);
}

void define_events(const detail::driver_api& api) {
  define(api.event_create, fails::with_the_gpu, [](world& w, CUevent* out, unsigned) {
    if (const CUresult status = w.context_status()) return status;
    *out = w.new_handle<CUevent>();
    w.events.emplace(*out, event{w.current()});
    return ok;
  });
  define(api.event_destroy, fails::never, [](world& w, CUevent handle) {
    return on_event(w, handle, [&](event&) { return w.events.erase(handle), ok; });
  });
  define(api.event_record, fails::with_the_gpu, [](world& w, CUevent handle, CUstream on) {
    return on_ordinary(w, on, [&](stream& found) {
      return on_event(w, handle, [&](event& point) {
        if (point.device != found.device) return w.violate("an event was recorded in another context");
        return point.before = found.before, ok;
      });
    });
  });
  define(api.event_synchronize, fails::with_the_gpu, [](world& w, CUevent handle) {
    if (const CUresult result = unsafe_call(w)) return result;
    return on_event(w, handle, [&](event& point) { return w.wait_for(point.before), ok; });
  });
  define(api.event_query, fails::with_the_gpu, [](world& w, CUevent handle) {
    if (const CUresult result = unsafe_call(w)) return result;
    return on_event(w, handle, [&](event& point) {
      if (point.before.ends_at > w.now) return CUDA_ERROR_NOT_READY;
      return point.before.observe(), ok;
    });
  });
}

void define_graphs(const detail::driver_api& api) {
  define(api.node_dependencies, fails::when_told,
         [](world&, CUgraphNode handle, CUgraphNode* out, CUgraphEdgeData*, std::size_t* count) {
           const std::vector<CUgraphNode>& parents = reinterpret_cast<node*>(handle)->parents;
           if (out != nullptr) std::copy(parents.begin(), parents.end(), out);
           return answer(count, parents.size());
         });
  define(api.user_object_create, fails::when_told,
         [](world& w, CUuserObject* out, void* data, CUhostFn destroy, unsigned, unsigned) {
           *out = w.new_handle<CUuserObject>();
           w.user_objects[*out] = {data, destroy};
           return ok;
         });
  define(api.user_object_release, fails::never,
         [](world& w, CUuserObject object, unsigned) { return w.release(object), ok; });
  define(api.graph_retain_user_object, fails::when_told,
         [](world&, CUgraph handle, CUuserObject object, unsigned, unsigned) {
           reinterpret_cast<graph*>(handle)->objects.push_back(object);
           return ok;
         });
}

void define_pools(const detail::driver_api& api) {
  define(api.pool_create, fails::with_the_gpu, calling<pool_create>);
  define(api.pool_destroy, fails::never, calling<pool_destroy>);
  define(api.pool_trim, fails::with_the_gpu, [](world& w, CUmemoryPool handle, std::size_t keep) {
    return on_pool(w, handle, [&](memory_pool& pool) { return pool.trim(keep), ok; });
  });
  define(api.pool_attribute, fails::when_told,
         [](world& w, CUmemoryPool handle, CUmemPool_attribute which, void* out) {
           return on_pool(w, handle, [&](memory_pool& pool) {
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
           return on_pool(w, handle, [&](memory_pool& pool) {
             return answer(out, pool.access.count(where->id) != 0 ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                                                                  : CU_MEM_ACCESS_FLAGS_PROT_NONE);
           });
         });
  define(api.pool_set_access, fails::when_told, calling<pool_set_access>);
  define(api.pool_allocate, fails::with_the_gpu, calling<pool_allocate>);
  define(api.pool_free, fails::with_the_gpu, calling<pool_free>);
}

}  // namespace

void install_driver() {
  detail::driver_api& api = detail::the_driver.api;
  for (const auto part :
       {define_devices, define_contexts, define_streams, define_events, define_graphs, define_pools}) {
    part(api);
  }
  api.resolve = [](const char* symbol) {
    const auto found = symbol_table().find(symbol);
    return found != symbol_table().end() ? found->second : nullptr;
  };
  api.pause = [] {
    std::this_thread::yield();
    const std::lock_guard lock{the_world->mutex};
    the_world->pass_time_to(the_world->now + 1);
  };
  api.online_nodes = [] { return the_world->description.numa_nodes; };
  api.bind();
  detail::the_driver.ready = true;
}

}  // namespace cupool::simulator
