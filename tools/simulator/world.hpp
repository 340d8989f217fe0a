// The state of the simulated machine, which its driver and its controls share under one mutex.
#pragma once

#include <atomic>
#include <condition_variable>
#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <random>
#include <set>
#include <simulator/edges.hpp>
#include <simulator/machine.hpp>
#include <simulator/memory_pool.hpp>
#include <simulator/virtual_memory.hpp>
#include <unordered_map>

namespace cupool::simulator {

/// A context, whose handle is the address of this. Each GPU has a primary one.
struct context {
  gpu_description description;
  int index = 0;  ///< Of its GPU.
  bool active = false;
  unsigned long long id = 0;
  std::uint64_t observed = 0;
  std::uint64_t ends_at = 0;
  context* primary = nullptr;  ///< Of a green context. Its work is that one's, and so outlives it.
  clock of_ended_streams{};
  std::set<int> reaches{};  ///< The other GPUs whose plain allocations it can use.

  context& regular() { return primary != nullptr ? *primary : *this; }
};

struct access {
  range where;
  bool is_write;
  std::uint32_t value;
  std::optional<range> copied_from{};  ///< For a write, in place of `value`.
};

struct node {
  edge_list parents;
  std::optional<access> does;
};

struct user_object {
  void* data;
  CUhostFn destroy;
};

struct graph {
  std::uint64_t capture_id = 0;
  std::deque<node> nodes;
  std::vector<CUuserObject> objects;
  clock launches;
  int references = 1;
  bool capturing = true;
  bool invalidated = false;
};

struct stream {
  unsigned long long id;
  context* owner;
  bool blocking;
  std::shared_ptr<queue> own;
  clock before{};
  std::shared_ptr<graph> capture{};
  edge_list frontier{};
  std::uint64_t backlog_ends_at = 0;  ///< Until then, only `room` more calls can queue anything.
  int room = 0;
  work last_free{};
};

struct event {
  context* owner;
  clock before{};
};

struct thread_state {
  std::vector<context*> contexts;
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  bool in_host_function = false;
};

/// The work that last wrote some memory, and the reads since.
struct history {
  work written;
  std::vector<work> reads;
  std::optional<std::uint32_t> value;
};

struct graph_use {
  std::weak_ptr<graph> by;
  CUgraphNode at;
};

struct allocation {
  std::uintptr_t end;
  std::shared_ptr<memory_pool> pool;  ///< Null if it is plain. A destroyed pool lasts until its last free.
  // The rest is for a plain one.
  enum class kind { device, managed, host, registered } memory = kind::device;
  context* owner = nullptr;
  int preferred = -1;
};

struct symbol_state {
  std::uint64_t calls = 0;
  int failures_left = 0;
  int spared = 0;
  CUresult error = CUDA_SUCCESS;
  bool has_failed = false;
};

struct world {
  machine_description description;
  std::mutex mutex;
  std::uint64_t now = 0;
  std::uint64_t serial = 0;  ///< Numbers work, and makes ids and handles.
  std::deque<context> gpus;
  std::deque<context> created_contexts;
  std::unordered_map<std::uint64_t, thread_state> threads;
  std::unordered_map<CUstream, stream> streams;
  std::map<std::pair<context*, std::uint64_t>, stream>
      default_streams;  ///< By thread; 0 for the legacy stream.
  std::vector<CUstream> dead_stream_handles;
  std::unordered_map<CUevent, event> events;
  std::list<std::shared_ptr<graph>> graphs;
  std::unordered_map<CUuserObject, user_object> user_objects;
  std::map<CUmemoryPool, std::shared_ptr<memory_pool>> pools;
  std::vector<std::pair<CUmemoryPool, access_list>> dead_pools;  ///< With the peers that they leave behind.
  std::map<std::uintptr_t, allocation> allocations;
  std::map<std::uintptr_t, int> preferred_nodes;  ///< Of host mappings that are about to be registered.
  std::uintptr_t next_plain = std::uintptr_t{1} << 60;
  std::map<int, std::size_t> plain_bytes;  ///< By GPU.
  std::size_t copied_bytes = 0;
  virtual_memory pages;
  // These two go by physical address.
  range_map<history> memory;
  range_map<std::vector<graph_use>> graph_memory;
  std::vector<std::string> violations;
  /// The launch of the library's kernel that has last set each word.
  std::map<const void*, work> milestones;

  std::map<std::string, symbol_state> symbols;
  std::uint64_t calls = 0;
  std::mt19937_64 random;
  unsigned fail_one_in = 0;
  unsigned fail_spacing = 0;
  std::uint64_t last_failure = 0;
  bool sticky_error = false;

  std::function<void()> before_blocking_call;
  std::condition_variable_any time_passed;
  int stuck_threads = 0;  ///< Those that wait for room in a launch queue.

  template <class Handle>
  Handle new_handle() {
    return reinterpret_cast<Handle>(0x10000 + ++serial * 16);
  }

  CUresult violate(const std::string& what) {
    if (violations.size() < 16) violations.push_back(what);
    return CUDA_ERROR_INVALID_HANDLE;
  }

  /// Unlike a thread's id, this is never reused.
  static std::uint64_t thread_number() {
    static std::atomic<std::uint64_t> last{0};
    thread_local const std::uint64_t number = ++last;
    return number;
  }

  thread_state& this_thread() { return threads[thread_number()]; }

  context* current() {
    const std::vector<context*>& stack = this_thread().contexts;
    return stack.empty() ? nullptr : stack.back();
  }

  CUresult context_status() {
    const context* const device = current();
    if (device == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
    return device->active ? CUDA_SUCCESS : CUDA_ERROR_CONTEXT_IS_DESTROYED;
  }

  void activate(context& device) {
    if (!device.active) device.id = ++serial;
    device.active = true;
  }

  stream new_stream(context& owner, bool blocking) {
    const std::uint64_t id = ++serial;
    return {id, &owner, blocking, std::make_shared<queue>(queue{id, &owner.regular().observed})};
  }

  CUstream create_stream(bool blocking) {
    CUstream handle = new_handle<CUstream>();
    if (description.recycle_stream_handles && !dead_stream_handles.empty()) {
      handle = dead_stream_handles.back();
      dead_stream_handles.pop_back();
    }
    streams.emplace(handle, new_stream(*current(), blocking));
    return handle;
  }

  /// For a stream that is about to be destroyed.
  void remember_work(const stream& ended) const {
    ended.owner->regular().of_ended_streams.join(description.check_order ? ended.before
                                                                         : clock{{}, ended.before.ends_at});
  }

  CUresult destroy_stream(CUstream handle) {
    const auto found = streams.find(handle);
    if (found == streams.end()) return violate("a dead stream was destroyed");
    remember_work(found->second);
    streams.erase(found);
    if (description.recycle_stream_handles) dead_stream_handles.push_back(handle);
    return CUDA_SUCCESS;
  }

  CUresult find(CUstream handle, stream*& found) {
    if (handle == nullptr || handle == CU_STREAM_LEGACY || handle == CU_STREAM_PER_THREAD) {
      if (const CUresult status = context_status()) return status;
      if (handle == CU_STREAM_PER_THREAD && current()->primary != nullptr) return CUDA_ERROR_INVALID_HANDLE;
      const std::pair key{current(), handle == CU_STREAM_PER_THREAD ? thread_number() : 0};
      auto entry = default_streams.find(key);
      if (entry == default_streams.end())
        entry = default_streams.emplace(key, new_stream(*current(), true)).first;
      found = &entry->second;
      if (description.implicit_order && key.second == 0) {
        for (const auto& [other_key, other] : default_streams) {
          if (other_key.first == key.first) found->before.join(other.before);
        }
      }
      return CUDA_SUCCESS;
    }
    const auto entry = streams.find(handle);
    if (entry == streams.end()) return violate("a dead stream handle was used");
    found = &entry->second;
    return CUDA_SUCCESS;
  }

  template <class Visit>
  void for_each_stream(Visit visit) {
    for (auto& entry : streams) visit(entry.second);
    for (auto& entry : default_streams) visit(entry.second);
  }

  work enqueue(stream& on, std::uint64_t steps = 0) {
    work added{on.own, ++serial};
    on.before.add(added);
    on.before.ends_at = std::max(on.before.ends_at, now) + steps;
    context& regular = on.owner->regular();
    regular.ends_at = std::max(regular.ends_at, on.before.ends_at);
    return added;
  }

  /// Blocks, in real time, while the launch queue of `on` is full. After three seconds, its work ends by
  /// itself.
  void await_room(stream& on) {
    const std::uint64_t until = on.backlog_ends_at;
    if (until <= now || on.room-- > 0) return;
    ++stuck_threads;
    time_passed.wait_for(mutex, std::chrono::seconds{3}, [&] { return until <= now; });
    --stuck_threads;
    pass_time_to(until);
  }

  /// For the calls that need the context to themselves, which a thread that waits for room prevents.
  void await_stuck_threads() {
    time_passed.wait(mutex, [&] { return stuck_threads == 0; });
  }

  /// Releases the graphs that are destroyed and whose launches have ended.
  void pass_time_to(std::uint64_t time) {
    now = std::max(now, time);
    time_passed.notify_all();
    graphs.remove_if([&](const std::shared_ptr<graph>& item) {
      if (item->references != 0 || item->launches.ends_at > now) return false;
      item->launches.observe();
      for (CUuserObject object : item->objects) release(object);
      return true;
    });
  }

  void release(CUuserObject handle) {
    const user_object object = user_objects.at(handle);
    user_objects.erase(handle);
    object.destroy(object.data);
  }

  void wait_for(const clock& point) {
    pass_time_to(point.ends_at);
    point.observe();
    for (const work& known : point.latest)
      known.on->synchronized = std::max(known.on->synchronized, known.number);
    release_above_thresholds();
  }

  void wait_for(context& device) {
    if (device.primary != nullptr) {
      return for_each_stream([&](stream& own) {
        if (own.owner == &device) wait_for(own.before);
      });
    }
    pass_time_to(device.ends_at);
    device.observed = serial;
    release_above_thresholds();
  }

  void release_above_thresholds() {
    for (const auto& [handle, pool] : pools) pool->trim(pool->attributes[CU_MEMPOOL_ATTR_RELEASE_THRESHOLD]);
  }

  /// Says whether there was a capture.
  bool invalidate_captures() {
    bool any = false;
    for (const std::shared_ptr<graph>& item : graphs) {
      if (item->capturing) any = item->invalidated = true;
    }
    return any;
  }

  [[nodiscard]] std::size_t host_room() const {
    return description.host_room - std::min(description.host_room, pages.host_bytes);
  }

  /// What all allocations leave of a GPU's memory.
  [[nodiscard]] std::size_t free_memory(int device) const {
    std::size_t used = pages.bytes_on(device) + (plain_bytes.count(device) != 0 ? plain_bytes.at(device) : 0);
    for (const auto& [handle, pool] : pools)
      used += pool->on_device() && pool->properties.location.id == device ? pool->reserved() : 0;
    return gpus[device].description.memory - used;
  }

  /// Whether the GPU has `bytes` free, if need be once its pools but `spared` have given up their idle
  /// memory.
  bool find_room(int device, std::size_t bytes, const memory_pool* spared = nullptr) {
    std::size_t room = free_memory(device);
    if (bytes <= room) return true;
    std::vector<memory_pool*> donors;
    for (const auto& [handle, pool] : pools) {
      if (pool.get() != spared && pool->on_device() && pool->properties.location.id == device)
        room += donors.emplace_back(pool.get())->idle_bytes();
    }
    if (bytes > room) return false;
    for (memory_pool* pool : donors) pool->trim(0);
    return true;
  }

  /// Gives the next entry.
  auto end_plain_allocation(std::map<std::uintptr_t, allocation>::iterator entry) {
    const range where{entry->first, entry->second.end};
    memory.clear(where);
    graph_memory.clear(where);
    if (entry->second.memory == allocation::kind::device) {
      plain_bytes[entry->second.owner->index] -= where.size();
    } else if (entry->second.memory != allocation::kind::registered) {
      munmap(reinterpret_cast<void*>(where.begin), where.size());
    }
    return allocations.erase(entry);
  }

  /// Whether all earlier work on `where` comes before `point`; with `reads` off, only the writes must.
  bool is_ordered(range where, const clock& point, bool reads = true) const {
    bool ordered = true;
    memory.inspect(where, [&](const history& past) {
      ordered = ordered && point.follows(past.written);
      for (const work& read : past.reads) ordered = ordered && (!reads || point.follows(read));
    });
    return ordered;
  }

  bool is_used_by_a_graph(range where) const {
    bool used = false;
    graph_memory.inspect(where, [&](const std::vector<graph_use>& uses) {
      for (const graph_use& use : uses) {
        const std::shared_ptr<graph> by = use.by.lock();
        used = used || (by && !by->invalidated);
      }
    });
    return used;
  }
};

/// Null while no machine lives.
inline world* the_world = nullptr;

/// Makes cupool call the simulated driver.
void install_driver();

}  // namespace cupool::simulator
