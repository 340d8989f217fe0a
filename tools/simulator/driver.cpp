// The simulated driver's entry points. test/core/driver_behaviour.cpp holds them to the real ones.
#include <simulator/accesses.hpp>
#include <simulator/entry_point.hpp>
#include <src/driver/device.hpp>
#include <thread>

namespace cupool::simulator {
namespace {

context* context_at(CUcontext handle) { return reinterpret_cast<context*>(handle); }
CUcontext handle_of(context* item) { return reinterpret_cast<CUcontext>(item); }

template <class Call>
CUresult on_event(world& w, CUevent handle, Call call) {
  const auto found = w.events.find(handle);
  return found != w.events.end() ? call(found->second) : w.violate("a dead event handle was used");
}

CUresult device_attribute(world& w, int* value, CUdevice_attribute attribute, CUdevice device) {
  if (!is_device(w, device)) return CUDA_ERROR_INVALID_DEVICE;
  const gpu_description& described = w.gpus[device].description;
  if (attribute == detail::host_pools_attribute) {
    return w.description.driver_version < 13000 ? CUDA_ERROR_INVALID_VALUE
                                                : answer(value, described.host_memory_pools);
  }
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED:
      return answer(value, described.numa_memory_pools);
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED:
      return answer(value, described.fabric_handles);
    case CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return answer(value, described.virtual_memory);
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED:
      return answer(value, described.host_pages);
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED:
      return answer(value, described.memory_pools);
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
      return answer(value, described.concurrent_managed_access);
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
      return answer(value, 1);
    case CU_DEVICE_ATTRIBUTE_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM:
      return answer(value, described.registered_memory);
    case CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK:
      return answer(value, described.decompression);
    case CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID:
      return answer(value, described.numa_node);
    case CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES:
      return answer(value, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    default:
      return answer(value, 0);
  }
}

CUresult capture_info(world& w, CUstream handle, CUstreamCaptureStatus* status, cuuint64_t* id,
                      CUgraph* captured, const CUgraphNode** nodes, const CUgraphEdgeData** edges,
                      std::size_t* count) {
  stream* found = nullptr;
  if (const CUresult result = w.find(handle, found)) return result;
  if (legacy_is_blocked(w, handle, false)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!found->capture) return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
  if (found->capture->invalidated) return answer(status, CU_STREAM_CAPTURE_STATUS_INVALIDATED);
  if (id != nullptr) {
    *id = found->capture->capture_id;
    *captured = reinterpret_cast<CUgraph>(found->capture.get());
    *nodes = found->frontier.from.data();
    *edges = found->frontier.data.data();
    *count = found->frontier.from.size();
  }
  return answer(status, CU_STREAM_CAPTURE_STATUS_ACTIVE);
}

CUresult record_context(world& w, CUcontext handle, CUevent recorded) {
  if (w.invalidate_captures()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  return on_event(w, recorded, [&](event& point) {
    point.before = context_at(handle)->of_ended_streams;
    w.for_each_stream([&](stream& other) {
      if (&other.owner->regular() == context_at(handle)) point.before.join(other.before);
    });
    return ok;
  });
}

CUresult copy(world& w, CUdeviceptr to, CUdeviceptr from, std::size_t bytes, CUstream handle) {
  if (const CUresult status = w.context_status()) return status;
  stream* on = nullptr;
  if (const CUresult result = w.find(handle, on)) return result;
  if (legacy_is_blocked(w, handle, true)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  const access what{{to, to + bytes}, true, 0, range{from, from + bytes}};
  w.copied_bytes += bytes;
  on->capture ? capture(w, *on, what) : perform(w, on, what);
  return ok;
}

CUresult create_stream(world& w, CUstream* out, unsigned flags) {
  return w.context_status() != ok ? w.context_status()
                                  : answer(out, w.create_stream(flags == CU_STREAM_DEFAULT));
}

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
    return answer(out, handle_of(&w.gpus[device]));
  });
  define(api.primary_release, fails::never, [](world&, CUdevice) { return ok; });
  define(api.primary_state, fails::when_told, [](world& w, CUdevice device, unsigned*, int* active) {
    return answer(active, w.gpus.at(device).active);
  });
}

void define_contexts(const detail::driver_api& api) {
  define(api.context_current, fails::when_told,
         [](world& w, CUcontext* out) { return answer(out, handle_of(w.current())); });
  define(api.context_device, fails::when_told, [](world& w, CUdevice* out) {
    return w.context_status() != ok ? w.context_status() : answer(out, w.current()->index);
  });
  define(api.context_id, fails::when_told, [](world&, CUcontext context, unsigned long long* out) {
    return context_at(context)->active ? answer(out, context_at(context)->id)
                                       : CUDA_ERROR_CONTEXT_IS_DESTROYED;
  });
  define(api.context_push, fails::when_told, [](world& w, CUcontext context) {
    w.this_thread().contexts.push_back(context_at(context));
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
  define(api.context_record_event, fails::with_the_gpu, calling<record_context>);
  // Only sharing calls this.
  define(detail::entry_point<CUcontext*, CUgreenCtx>{"cuCtxFromGreenCtx"}, fails::when_told,
         [](world&, CUcontext* out, CUgreenCtx green) {
           return answer(out, reinterpret_cast<CUcontext>(green));
         });
  define(api.exchange_capture_mode, fails::never, [](world& w, CUstreamCaptureMode* mode) {
    std::swap(w.this_thread().mode, *mode);
    return ok;
  });
}

void define_streams(const detail::driver_api& api) {
  define(api.stream_create, fails::with_the_gpu, calling<create_stream>);
  define(api.stream_create_with_priority, fails::with_the_gpu,
         [](world& w, CUstream* out, unsigned flags, int) { return create_stream(w, out, flags); });
  define(api.stream_destroy, fails::never,
         [](world& w, CUstream handle) { return w.destroy_stream(handle); });
  define(api.launch_host_function, fails::when_told, [](world&, CUstream, CUhostFn, void*) { return ok; });
  define(api.stream_id, fails::when_told, [](world& w, CUstream handle, unsigned long long* out) {
    return on_eager(w, handle, [&](stream& found) { return answer(out, found.id); });
  });
  define(api.stream_context, fails::when_told,
         [](world& w, CUstream handle, CUcontext* out, CUgreenCtx* green) {
           stream* found = nullptr;
           if (const CUresult result = w.find(handle, found)) return result;
           if (legacy_is_blocked(w, handle, true)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
           *green = found->owner->primary != nullptr ? reinterpret_cast<CUgreenCtx>(found->owner) : nullptr;
           return answer(out, handle_of(&found->owner->regular()));
         });
  define(api.stream_query, fails::with_the_gpu, [](world& w, CUstream handle) {
    if (const CUresult result = unsafe_call(w)) return result;
    return on_eager(w, handle,
                    [&](stream& found) { return found.before.ends_at > w.now ? CUDA_ERROR_NOT_READY : ok; });
  });
  define(api.stream_synchronize, fails::with_the_gpu, [](world& w, CUstream handle) {
    if (const CUresult result = unsafe_call(w)) return result;
    return on_eager(w, handle, [&](stream& found) { return w.wait_for(found.before), ok; });
  });
  define(api.stream_wait_event, fails::with_the_gpu,
         [](world& w, CUstream handle, CUevent awaited, unsigned) {
           return queue_on(w, handle, [&](stream& found) {
             return on_event(w, awaited, [&](event& point) { return found.before.join(point.before), ok; });
           });
         });
  define(api.stream_is_capturing, fails::with_the_gpu,
         [](world& w, CUstream handle, CUstreamCaptureStatus* out) {
           return capture_info(w, handle, out, nullptr, nullptr, nullptr, nullptr, nullptr);
         });
  define(api.copy, fails::with_the_gpu, calling<copy>);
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
    return queue_on(w, on, [&](stream& found) {
      return on_event(w, handle, [&](event& point) {
        if (&point.owner->regular() != &found.owner->regular())
          return w.violate("an event was recorded in another context");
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
         [](world&, CUgraphNode handle, CUgraphNode* out, CUgraphEdgeData* edges, std::size_t* count) {
           const edge_list& parents = reinterpret_cast<node*>(handle)->parents;
           if (out != nullptr) {
             std::copy(parents.from.begin(), parents.from.end(), out);
             std::copy(parents.data.begin(), parents.data.end(), edges);
           }
           return answer(count, parents.from.size());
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

}  // namespace

bool is_in_driver_call() noexcept { return driver_call::depth != 0; }

void install_driver() {
  detail::driver_api& api = detail::the_driver().api;
  for (const auto part : {define_devices, define_contexts, define_streams, define_events, define_graphs,
                          define_kernel, define_pools, define_pages, define_plain}) {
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
  api.clock = []() -> std::chrono::nanoseconds {
    const std::lock_guard lock{the_world->mutex};
    return std::chrono::microseconds{200} * the_world->now;
  };
  api.online_nodes = [] { return the_world->description.numa_nodes; };
  api.prefer_node = [](void* base, std::size_t, int node) {
    const driver_call inside;
    const std::lock_guard lock{the_world->mutex};
    const std::vector<int>& refused = the_world->description.refused_nodes;
    if (std::count(refused.begin(), refused.end(), node) != 0) return false;
    the_world->preferred_nodes[reinterpret_cast<std::uintptr_t>(base)] = node;
    return true;
  };
  api.populate = [](void*, std::size_t, void (*pin)(void*), void* context) { pin(context); };
  api.host_room = [] {
    const std::lock_guard lock{the_world->mutex};
    return the_world->host_room();
  };
  api.cores = [] { return the_world->description.cores; };
  api.copy_on_host = [](std::uintptr_t to, std::uintptr_t from, std::size_t bytes) {
    const driver_call inside;
    const std::lock_guard lock{the_world->mutex};
    copy_on_cpu(*the_world, {to, to + bytes}, {from, from + bytes});
  };
  api.bind();
  detail::the_driver().ready = true;
}

}  // namespace cupool::simulator
