// The calls that the PyTorch backend would make to the installed package's engine, for simulated_torch.py.
#include <cupool/detail/hit/stream_query.hpp>
#include <engine.hpp>
#include <src/driver/plain_calls.hpp>

namespace {

using namespace cupool::python;

engine* the_engine = nullptr;

struct plain_segments final : segment_source {
  void* allocate(std::size_t bytes) override {
    return reinterpret_cast<void*>(cupool::detail::allocate_on_device(bytes));
  }
  void release(void* base) override {
    cupool::detail::try_free_on_device(reinterpret_cast<std::uintptr_t>(base));
  }
};

}  // namespace

extern "C" {

void start_engine(engine* given) {
  the_engine = given;
  given->start({[] { return false; }, [](int) { return std::optional<torch_stream>{}; },
                std::make_shared<plain_segments>()});
}

void* allocate_tensor(std::size_t bytes, int device, CUstream stream) {
  return the_engine->device(device).allocate({bytes, {stream, device}}).pointer;
}
void free_tensor(void* pointer) { the_engine->free(pointer, {}); }
void record_tensor(void* pointer, int device, CUstream stream) {
  the_engine->record_stream(pointer, {stream, device});
}
void empty_cache() { the_engine->empty_cache(no_private_pool); }

// These are for device 0.

void begin_graph(unsigned pool, CUstream stream) {
  private_memory& pools = the_engine->device(0).pools();
  pools.begin_route({pool, 0}, [](CUstream asked) { return !cupool::detail::surely_not_capturing(asked); });
  pools.mark_capture({pool, 0}, {stream});
}
void end_graph(unsigned pool) { the_engine->device(0).pools().end_route({pool, 0}); }
void release_graph(unsigned pool) { the_engine->device(0).pools().release({pool, 0}); }

void reset_peaks() { the_engine->device(0).reset_peaks(); }
std::int64_t peak_bytes(bool reserved) {
  const figures now = the_engine->device(0).read_figures();
  return (reserved ? now.reserved_bytes : now.live_bytes).all.peak;
}
}
