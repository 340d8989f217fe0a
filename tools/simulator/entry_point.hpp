// What the simulated entry points share: capture rules, injected failures and the table of symbols.
#pragma once

#include <algorithm>
#include <cupool/detail/base/process.hpp>
#include <set>
#include <simulator/world.hpp>
#include <src/base/mutex.hpp>
#include <src/base/surroundings.hpp>
#include <src/driver/table.hpp>

namespace cupool::simulator {

inline constexpr CUresult ok = CUDA_SUCCESS;

inline bool is_device(const world& w, int device) {
  return device >= 0 && device < static_cast<int>(w.gpus.size());
}

template <class Out, class Value>
CUresult answer(Out* out, Value value) {
  *out = static_cast<Out>(value);
  return ok;
}

/// For the calls that a global-mode capture forbids on any thread that is not relaxed.
inline CUresult unsafe_call(world& w) {
  const bool broke = w.this_thread().mode != CU_STREAM_CAPTURE_MODE_RELAXED && w.invalidate_captures();
  return broke ? CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED : ok;
}

inline bool legacy_is_blocked(world& w, CUstream handle, bool invalidate) {
  const auto capturing = [](const std::shared_ptr<graph>& item) { return item->capturing; };
  if (handle != nullptr && handle != CU_STREAM_LEGACY) return false;
  if (std::none_of(w.graphs.begin(), w.graphs.end(), capturing)) return false;
  bool blocked = false;
  w.for_each_stream([&](stream& other) {
    if (!other.capture || !other.blocking || other.owner != w.current()) return;
    blocked = true;
    if (invalidate) other.capture->invalidated = true;
  });
  return blocked;
}

/// Runs `call` on a stream that does not capture. cupool has no business making it on one that does.
template <class Call>
CUresult on_eager(world& w, CUstream handle, Call call) {
  stream* found = nullptr;
  if (const CUresult result = w.find(handle, found)) return result;
  if (legacy_is_blocked(w, handle, true)) return CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
  if (!found->capture) return call(*found);
  found->capture->invalidated = true;
  return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

/// As `on_eager`, for a call that takes room in the stream's launch queue.
template <class Call>
CUresult queue_on(world& w, CUstream handle, Call call) {
  return on_eager(w, handle, [&](stream& found) { return w.await_room(found), call(found); });
}

/// How a call can hold up its thread, and whether a host function may make it. Measured on driver 580.
struct conduct {
  bool needs_whole_context;
  bool can_block;
  bool refused_in_host_function;

  static conduct of(const std::string& symbol) {
    static const std::set<std::string> whole_context{"cuEventCreate",      "cuEventDestroy_v2",
                                                     "cuStreamCreate",     "cuStreamCreateWithPriority",
                                                     "cuStreamDestroy_v2", "cuLaunchHostFunc"};
    static const std::set<std::string> prompt{"cuCtxGetCurrent",
                                              "cuCtxGetDevice",
                                              "cuCtxGetId",
                                              "cuCtxPushCurrent_v2",
                                              "cuCtxPopCurrent_v2",
                                              "cuStreamGetId",
                                              "cuStreamGetCtx_v2",
                                              "cuStreamIsCapturing",
                                              "cuStreamGetCaptureInfo_v3",
                                              "cuThreadExchangeStreamCaptureMode",
                                              "cuEventQuery",
                                              "cuGraphNodeGetDependencies_v2",
                                              "cuUserObjectCreate",
                                              "cuUserObjectRelease",
                                              "cuGraphRetainUserObject",
                                              "cuGetErrorName"};
    static const std::set<std::string> permitted{"cuStreamIsCapturing", "cuStreamGetId",
                                                 "cuStreamGetCtx_v2",   "cuEventQuery",
                                                 "cuEventRecord",       "cuThreadExchangeStreamCaptureMode",
                                                 "cuGetErrorName"};
    return {whole_context.count(symbol) != 0, prompt.count(symbol) == 0, permitted.count(symbol) == 0};
  }
};

/// Needs the world's mutex, which it may release.
inline void enter_blocking_call(world& w, const char* symbol, conduct how) {
  if (detail::pool_mutex::any_held()) {
    // That is how a poll tells the tool of an event that has completed.
    if (detail::under_compute_sanitizer() && std::string_view{symbol} == "cuEventSynchronize") return;
    w.violate(std::string{symbol} + ", which can block, was called under a pool's mutex");
  } else if (const std::function<void()> step = w.before_blocking_call) {
    w.mutex.unlock();
    step();
    w.mutex.lock();
  }
  if (how.needs_whole_context) w.await_stuck_threads();
}

/// How a call takes part in injected failures.
enum class fails { never, when_told, with_the_gpu };

inline CUresult injected_failure(world& w, symbol_state& symbol, fails how) {
  ++symbol.calls;
  ++w.calls;
  CUresult error = ok;
  if (how == fails::never) return error;
  if (w.sticky_error && how == fails::with_the_gpu) return CUDA_ERROR_ILLEGAL_ADDRESS;
  if (symbol.spared > 0) {
    --symbol.spared;
  } else if (symbol.failures_left > 0) {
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

inline std::map<std::string, void*>& symbol_table() {
  static std::map<std::string, void*> table;
  return table;
}

struct driver_call {
  static inline thread_local int depth = 0;

  driver_call() noexcept { ++depth; }
  driver_call(const driver_call&) = delete;
  driver_call& operator=(const driver_call&) = delete;
  ~driver_call() { --depth; }
};

/// Makes a plain function of `body`, which gets the locked world first. Each lambda has its own statics here.
template <class... Args, class Body>
void define(const detail::entry_point<Args...>& entry, fails how, Body body) {
  static const Body kept = body;
  static symbol_state* symbol = nullptr;
  static fails kept_how{};
  static const char* const name = entry.symbol;
  static const conduct behaviour = conduct::of(name);
  symbol = &the_world->symbols[entry.symbol];
  kept_how = how;
  CUresult (*const function)(Args...) = [](Args... args) {
    const driver_call inside;
    const std::lock_guard lock{the_world->mutex};
    if (behaviour.refused_in_host_function && the_world->this_thread().in_host_function)
      return CUDA_ERROR_NOT_PERMITTED;
    if (behaviour.can_block) enter_blocking_call(*the_world, name, behaviour);
    const CUresult error = injected_failure(*the_world, *symbol, kept_how);
    return error != ok ? error : kept(*the_world, args...);
  };
  symbol_table()[entry.symbol] = reinterpret_cast<void*>(function);
}

template <auto Function>
constexpr auto calling = [](world& w, auto... args) { return Function(w, args...); };

void define_kernel(const detail::driver_api& api);
void define_pages(const detail::driver_api& api);
void define_plain(const detail::driver_api& api);
void define_pools(const detail::driver_api& api);

}  // namespace cupool::simulator
