// The program's side of the simulation: streams, kernels, graphs and injected failures.
#include <simulator/accesses.hpp>
#include <src/checks/hub.hpp>
#include <src/driver/free_wait.hpp>
#include <src/order/oracle.hpp>
#include <src/pool/default_table.hpp>
#include <src/pool/registry.hpp>
#include <stdexcept>

namespace cupool::simulator {
namespace {

stream& stream_of(world& w, CUstream handle) {
  stream* found = nullptr;
  if (w.find(handle, found) != CUDA_SUCCESS)
    throw std::logic_error{"the simulated program used a bad stream"};
  return *found;
}

graph& graph_of(CUgraph handle) { return *reinterpret_cast<graph*>(handle); }

/// Its streams, events and plain allocations go with it.
void end_context(world& w, context& ended) {
  if (ended.primary == nullptr) w.wait_for(ended);
  ended.active = false;
  for (const auto& [key, item] : w.default_streams) {
    if (item.owner == &ended && item.last_free.on && !item.last_free.synchronized()) {
      w.violate("a green context was destroyed with a free pending on its default stream, which leaks");
    }
  }
  const auto drop = [&](auto& objects) {
    for (auto it = objects.begin(); it != objects.end();)
      it = it->second.owner == &ended ? objects.erase(it) : std::next(it);
  };
  for (const auto& [handle, item] : w.streams) {
    if (item.owner == &ended) w.dead_stream_handles.push_back(handle);
  }
  w.for_each_stream([&](const stream& item) {
    if (item.owner == &ended) w.remember_work(item);
  });
  drop(w.streams);
  drop(w.default_streams);
  drop(w.events);
  for (auto entry = w.allocations.begin(); entry != w.allocations.end();)
    entry = entry->second.owner == &ended ? w.end_plain_allocation(entry) : std::next(entry);
}

CUcontext add_context(world& w, context* primary) {
  context& made = w.created_contexts.emplace_back(context{w.current()->description, w.current()->index});
  made.primary = primary;
  w.activate(made);
  return reinterpret_cast<CUcontext>(&made);
}

void submit(world& w, CUstream handle, const access& what) {
  const std::lock_guard lock{w.mutex};
  stream* const on = handle != nullptr ? &stream_of(w, handle) : nullptr;
  on != nullptr && on->capture ? capture(w, *on, what) : perform(w, on, what);
}

const allocation* allocation_at(const world& w, const void* pointer) {
  const auto address = reinterpret_cast<std::uintptr_t>(pointer);
  const auto after = w.allocations.upper_bound(address);
  return after != w.allocations.begin() && address < std::prev(after)->second.end ? &std::prev(after)->second
                                                                                  : nullptr;
}

const mapping* mapping_at(world& w, const void* pointer) {
  const mapping* found = nullptr;
  w.pages.for_each(range::of(pointer, 1), [&](range, const mapping& item) { found = &item; });
  return found;
}

CUmemAccess_flags access_at(world& w, int device, const void* pointer) {
  if (const mapping* const mapped = mapping_at(w, pointer)) return mapped->access.of(device);
  const allocation* const found = allocation_at(w, pointer);
  if (found != nullptr && found->pool) return found->pool->access.of(device);
  const bool can = found != nullptr && (found->owner->index == device ||
                                        w.gpus.at(device).reaches.count(found->owner->index) != 0);
  return can ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

// No other thread uses the registry when a machine ends, and destroying a pool takes its locks.
void forget_unfinished_pools() CUPOOL_UNANALYSED {
  detail::registry().abandoned.clear();
  detail::registry().ended.clear();
  for (const auto& [handle, entry] : detail::registry().wrapped)
    detail::registry().in_use.erase(entry.pool.get());
  detail::registry().wrapped.clear();
}

}  // namespace

machine::machine(const machine_description& description) : world_{std::make_unique<world>()} {
  if (the_world != nullptr) throw std::logic_error{"only one simulated machine can live at a time"};
  world_->description = description;
  for (const gpu_description& described : description.gpus) {
    world_->gpus.push_back({described, static_cast<int>(world_->gpus.size())});
  }
  the_world = world_.get();
  install_driver();
  if (!description.gpus.empty()) set_device(0);
}

machine::~machine() {
  fail_randomly(0, 0, 0);
  before_blocking_calls({});
  end_pools();
  forget_unfinished_pools();
  for (const auto& [handle, object] : world_->user_objects) object.destroy(object.data);
  detail::the_driver().ready = false;
  the_world = nullptr;
}

void machine::end_pools() {
  detail::defaults().clear();
  synchronize_all();
  detail::sweep_ended_pools(detail::waiting::allowed);
  detail::process_wide<detail::device_kits>().clear();
  detail::hub().forget_streams();
  detail::process_wide<detail::kept_pages>().clear();
  detail::service_context service{0};
  detail::process_wide<detail::order_oracle>().clear(service);
}

void machine::set_device(int device) {
  const std::lock_guard lock{world_->mutex};
  world_->this_thread().contexts.clear();
  if (device < 0) return;
  world_->activate(world_->gpus.at(device));
  world_->this_thread().contexts.push_back(&world_->gpus[device]);
}

int machine::device() {
  const std::lock_guard lock{world_->mutex};
  return world_->current() != nullptr ? world_->current()->index : -1;
}

void machine::reset_device(int device) {
  const std::lock_guard lock{world_->mutex};
  end_context(*world_, world_->gpus.at(device));
  world_->sticky_error = false;
}

CUcontext machine::create_context() {
  const std::lock_guard lock{world_->mutex};
  return add_context(*world_, nullptr);
}

CUcontext machine::create_green_context() {
  const std::lock_guard lock{world_->mutex};
  return add_context(*world_, &world_->gpus[world_->current()->index]);
}

void machine::set_context(CUcontext handle) {
  const std::lock_guard lock{world_->mutex};
  world_->this_thread().contexts.assign(1, reinterpret_cast<context*>(handle));
}

void machine::destroy_context(CUcontext handle) {
  const std::lock_guard lock{world_->mutex};
  end_context(*world_, *reinterpret_cast<context*>(handle));
}

CUstream machine::create_stream(bool blocking) {
  const std::lock_guard lock{world_->mutex};
  return world_->create_stream(blocking);
}

void machine::destroy_stream(CUstream stream) {
  const std::lock_guard lock{world_->mutex};
  world_->destroy_stream(stream);
}

void machine::synchronize(CUstream stream) {
  const std::lock_guard lock{world_->mutex};
  world_->wait_for(stream_of(*world_, stream).before);
}

void machine::synchronize_all() {
  const std::lock_guard lock{world_->mutex};
  for (context& primary : world_->gpus) world_->wait_for(primary);
  for (context& created : world_->created_contexts) world_->wait_for(created);
}

void machine::wait(CUstream stream, CUstream other, edge how) {
  const std::lock_guard lock{world_->mutex};
  auto& waiting = stream_of(*world_, stream);
  const auto& awaited = stream_of(*world_, other);
  if (awaited.capture) {
    waiting.capture = awaited.capture;
    waiting.frontier.join(awaited.frontier, how);
  } else if (how == edge::plain) {
    waiting.before.join(awaited.before);
  }
}

void machine::back_up(CUstream stream, std::uint64_t steps) {
  const std::lock_guard lock{world_->mutex};
  auto& on = stream_of(*world_, stream);
  world_->enqueue(on, steps);
  on.backlog_ends_at = on.before.ends_at;
  on.room = 1024;
}

void machine::as_host_function(const std::function<void()>& call) {
  const auto set = [&](bool inside) {
    const std::lock_guard lock{world_->mutex};
    world_->this_thread().in_host_function = inside;
  };
  set(true);
  call();
  set(false);
}

void machine::keep_busy(CUstream stream, std::uint64_t steps) {
  const std::lock_guard lock{world_->mutex};
  auto& on = stream_of(*world_, stream);
  world_->await_room(on);
  world_->enqueue(on, steps);
  const std::uint64_t lag = world_->description.longest_lag;
  if (on.before.ends_at - world_->now > lag) world_->pass_time_to(on.before.ends_at - lag);
}

bool machine::is_busy(CUstream stream) {
  const std::lock_guard lock{world_->mutex};
  return stream_of(*world_, stream).before.ends_at > world_->now;
}

void machine::advance(std::uint64_t steps) {
  const std::lock_guard lock{world_->mutex};
  world_->pass_time_to(world_->now + steps);
}

void machine::write(CUstream stream, void* pointer, std::size_t bytes, std::uint32_t value) {
  submit(*world_, stream, {range::of(pointer, bytes), true, value});
}

void machine::expect(CUstream stream, const void* pointer, std::size_t bytes, std::uint32_t value) {
  submit(*world_, stream, {range::of(pointer, bytes), false, value});
}

void machine::expect_unused(CUstream stream, const void* pointer, std::size_t bytes) {
  world& w = *world_;
  const std::lock_guard lock{w.mutex};
  const auto* const on = stream != nullptr ? &stream_of(w, stream) : nullptr;
  for (const range piece : translate(w, range::of(pointer, bytes))) check_unused(w, on, piece);
}

bool machine::can_reach(int device, const void* pointer) {
  const std::lock_guard lock{world_->mutex};
  return access_at(*world_, device, pointer) != CU_MEM_ACCESS_FLAGS_PROT_NONE;
}

bool machine::can_write(int device, const void* pointer) {
  const std::lock_guard lock{world_->mutex};
  return access_at(*world_, device, pointer) == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

bool machine::can_decompress(const void* pointer) {
  const std::lock_guard lock{world_->mutex};
  if (const mapping* const mapped = mapping_at(*world_, pointer)) return mapped->target->decompresses;
  const allocation* const found = allocation_at(*world_, pointer);
  return found != nullptr && (!found->pool || found->pool->properties.usage != 0);
}

bool machine::is_on_host_page(const void* pointer) {
  const std::lock_guard lock{world_->mutex};
  const mapping* const mapped = mapping_at(*world_, pointer);
  return mapped != nullptr && mapped->target->is_on_host;
}

int machine::preferred_place(const void* pointer) {
  const std::lock_guard lock{world_->mutex};
  const allocation* const found = allocation_at(*world_, pointer);
  return found != nullptr ? found->preferred : -1;
}

bool machine::is_managed(const void* pointer) {
  const std::lock_guard lock{world_->mutex};
  const allocation* const found = allocation_at(*world_, pointer);
  if (found == nullptr) return false;
  return found->pool ? found->pool->properties.allocType != CU_MEM_ALLOCATION_TYPE_PINNED
                     : found->memory == allocation::kind::managed;
}

void machine::begin_capture(CUstream stream) {
  const std::lock_guard lock{world_->mutex};
  auto& origin = stream_of(*world_, stream);
  origin.capture = world_->graphs.emplace_back(std::make_shared<graph>());
  origin.capture->capture_id = ++world_->serial;
}

CUgraph machine::end_capture(CUstream stream) {
  const std::lock_guard lock{world_->mutex};
  graph* const ended = stream_of(*world_, stream).capture.get();
  world_->for_each_stream([&](auto& member) {
    if (member.capture.get() != ended) return;
    member.capture.reset();
    member.frontier = {};
  });
  ended->capturing = false;
  if (!ended->invalidated) return reinterpret_cast<CUgraph>(ended);
  ended->references = 0;
  world_->pass_time_to(0);
  return nullptr;
}

void machine::clear_capture_dependencies(CUstream stream) {
  const std::lock_guard lock{world_->mutex};
  stream_of(*world_, stream).frontier = {};
}

void machine::weaken_capture_dependencies(CUstream stream, edge how) {
  const std::lock_guard lock{world_->mutex};
  edge_list& frontier = stream_of(*world_, stream).frontier;
  const edge_list before = std::exchange(frontier, {});
  frontier.join(before, how);
}

void machine::capture_kernel(CUstream stream, edge how) {
  weaken_capture_dependencies(stream, how);
  const std::lock_guard lock{world_->mutex};
  add_node(stream_of(*world_, stream), std::nullopt);
}

void machine::launch(CUgraph graph, CUstream stream) {
  const std::lock_guard lock{world_->mutex};
  auto& on = stream_of(*world_, stream);
  on.before.join(graph_of(graph).launches);
  for (const node& item : graph_of(graph).nodes) {
    if (item.does) perform(*world_, &on, *item.does);
  }
  world_->enqueue(on);
  graph_of(graph).launches = on.before;
}

void machine::retain_graph(CUgraph graph) {
  const std::lock_guard lock{world_->mutex};
  ++graph_of(graph).references;
}

void machine::destroy_graph(CUgraph graph) {
  const std::lock_guard lock{world_->mutex};
  --graph_of(graph).references;
  world_->pass_time_to(0);
}

void machine::fail(const std::string& symbol, CUresult error, int count, int spared) {
  const std::lock_guard lock{world_->mutex};
  world_->symbols.at(symbol).error = error;
  world_->symbols.at(symbol).failures_left = count;
  world_->symbols.at(symbol).spared = spared;
}

void machine::fail_randomly(std::uint64_t seed, unsigned one_in, unsigned spacing) {
  const std::lock_guard lock{world_->mutex};
  world_->random.seed(seed);
  world_->fail_one_in = one_in;
  world_->fail_spacing = spacing;
}

void machine::set_host_room(std::size_t bytes) {
  const std::lock_guard lock{world_->mutex};
  world_->description.host_room = bytes;
}

void machine::raise_sticky_error() {
  const std::lock_guard lock{world_->mutex};
  world_->sticky_error = true;
}

void machine::before_blocking_calls(std::function<void()> step) {
  const std::lock_guard lock{world_->mutex};
  world_->before_blocking_call = std::move(step);
}

std::uint64_t machine::calls(const std::string& symbol) {
  const std::lock_guard lock{world_->mutex};
  return world_->symbols.at(symbol).calls;
}

std::uint64_t machine::calls() {
  const std::lock_guard lock{world_->mutex};
  return world_->calls;
}

std::vector<std::string> machine::failed_symbols() {
  const std::lock_guard lock{world_->mutex};
  std::vector<std::string> names;
  for (const auto& [name, symbol] : world_->symbols) {
    if (symbol.has_failed) names.push_back(name);
  }
  return names;
}

census machine::count() {
  const world& w = *world_;
  const std::lock_guard lock{world_->mutex};
  const auto counts = [](const std::shared_ptr<memory_pool>& pool) {
    return !pool || !pool->is_out_of_reach();
  };
  const auto pools =
      std::count_if(w.pools.begin(), w.pools.end(), [&](const auto& entry) { return counts(entry.second); });
  const auto allocations = std::count_if(w.allocations.begin(), w.allocations.end(),
                                         [&](const auto& entry) { return counts(entry.second.pool); });
  return {w.streams.size(),
          w.events.size(),
          static_cast<std::size_t>(pools),
          static_cast<std::size_t>(allocations),
          w.user_objects.size(),
          w.pages.ranges.size(),
          w.pages.handles.size(),
          w.pages.mappings.size(),
          w.pages.bytes_on(0),
          w.pages.host_bytes,
          w.copied_bytes};
}

std::vector<std::string> machine::take_violations() {
  const std::lock_guard lock{world_->mutex};
  return std::exchange(world_->violations, {});
}

}  // namespace cupool::simulator
