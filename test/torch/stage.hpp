// An engine on a simulated machine, and the calls that PyTorch would make to it.
#pragma once

#include <core/simulated.hpp>
#include <torch/torch_engine.hpp>

namespace cupool::test {

using namespace python;

/// Stands for `cudaMalloc` and `cudaFree`.
struct simulated_runtime final : segment_source {
  std::vector<void*> given, returned;

  void* allocate(std::size_t bytes) override {
    return given.emplace_back(pointer_to(detail::allocate_on_device(bytes)));
  }
  void release(void* base) override { detail::try_free_on_device(address_of(returned.emplace_back(base))); }
};

template <class Machine>
class basic_torch_stage {
 public:
  Machine machine;
  const std::shared_ptr<simulated_runtime> runtime = std::make_shared<simulated_runtime>();
  pool_table pools;
  torch_engine engine{pools};
  CUstream main = machine.create_stream(), side = machine.create_stream();

  explicit basic_torch_stage(const simulator::machine_description& description = {}) : machine{description} {
    engine.start({[] { return false; }, [](int) { return std::optional<torch_stream>{}; }, runtime});
  }

  /// Frees what is left. The machine then fails the test if anything has leaked.
  ~basic_torch_stage() {
    if (std::uncaught_exceptions() != 0) return;
    for (void* pointer : live_) engine.free(pointer, {});
    engine.empty_cache(no_private_pool);
    engine.empty_pinned_cache();
  }

  static torch_stream foreign(CUstream stream) { return {stream, 0, /*lasts=*/false}; }

  torch_device& device() { return engine.device(0); }
  figures read() { return device().read_figures(); }
  std::size_t reserved() { return static_cast<std::size_t>(read().reserved_bytes.all.current); }

  void* allocate(torch_stream stream, std::size_t bytes) {
    return *live_.insert(engine.device(stream.device).allocate({bytes, stream}).pointer).first;
  }

  /// Allocates a block, and queues a kernel that fills it.
  void* fill(torch_stream stream, std::size_t bytes, std::uint32_t value = 1) {
    void* const pointer = allocate(stream, bytes);
    machine.write(stream.handle, pointer, bytes, value);
    return pointer;
  }

  void free(void* pointer) {
    live_.erase(pointer);
    engine.free(pointer, {});
  }

  restoration restore(const checkpoint& saved) {
    restoration done = device().pools().restore(saved);
    for (void* pointer : done.freed) live_.erase(pointer);
    live_.insert(done.allocated.begin(), done.allocated.end());
    return done;
  }

  void begin_route_of_capture(CUstream stream, pool_id pool) {
    device().pools().begin_route(pool, [](CUstream asked) { return !detail::surely_not_capturing(asked); });
    device().pools().mark_capture(pool, {stream});
  }

  void begin_capture(CUstream stream, pool_id pool) {
    begin_route_of_capture(stream, pool);
    machine.begin_capture(stream);
  }

  template <class Work>
  CUgraph capture(CUstream stream, pool_id pool, Work work) {
    begin_capture(stream, pool);
    work();
    CUgraph graph = machine.end_capture(stream);
    device().pools().end_route(pool);
    REQUIRE(graph != nullptr);
    return graph;
  }

  void destroy(CUgraph graph, pool_id pool) {
    device().pools().release(pool);
    machine.destroy_graph(graph);
  }

  /// As `torch.cuda.use_mem_pool`.
  template <class Work>
  void use(pool_id pool, Work work) {
    device().pools().begin_route(pool, [](CUstream) { return true; });
    const auto leave = [&](torch_device* on) { on->pools().end_route(pool), on->pools().release(pool); };
    const std::unique_ptr<torch_device, decltype(leave)> at_return{&device(), leave};
    work();
  }

 private:
  std::set<void*> live_;
};

using torch_stage = basic_torch_stage<checked_machine>;

inline constexpr pool_id graph_pool{1, 0}, mem_pool{0, 1};

}  // namespace cupool::test
