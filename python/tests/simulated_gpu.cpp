// Puts the simulated driver under the installed package, for simulated_gpu.py. The driver table is one per
// process, so the package's library needs no change.
#include <cstdio>
#include <simulator/sharing_machine.hpp>

namespace {

cupool::simulator::sharing_machine* machine = nullptr;
std::atomic<int> blocked_with_gil{0}, blocked_without_gil{0};

}  // namespace

extern "C" {

void start(int gpus, bool peer_access, bool virtual_memory, const char* numa_nodes) {
  cupool::simulator::machine_description description;
  description.gpus.resize(gpus);
  description.numa_nodes = numa_nodes;
  description.implicit_order = true;
  for (auto& gpu : description.gpus) {
    gpu.peer_access = peer_access;
    gpu.virtual_memory = virtual_memory;
  }
  machine = new cupool::simulator::sharing_machine{description};
  machine->visible = {1, 2, 3};
}

void set_device(int device) { machine->set_device(device); }
int device() { return machine->device(); }
CUstream create_stream() { return machine->create_stream(); }
CUstream create_blocking_stream() { return machine->create_stream(/*blocking=*/true); }
void destroy_stream(CUstream stream) { machine->destroy_stream(stream); }
void fail_once(const char* symbol) { machine->fail(symbol, CUDA_ERROR_UNKNOWN); }
void exhaust(const char* symbol) { machine->fail(symbol, CUDA_ERROR_OUT_OF_MEMORY, 1000); }
void fail_next_import() { machine->failing_imports = 1; }
void settle() { machine->settle(); }
void finish_all() { machine->synchronize_all(), machine->settle(); }
void hold_up(CUstream stream) { machine->hold_up(stream); }
bool is_busy(CUstream stream) { return machine->is_busy(stream); }
int mapped_segments() { return static_cast<int>(machine->mapped_segments()); }
/// Counts the driver calls that could block while `has_gil` says yes.
void watch_gil(int (*has_gil)()) {
  machine->before_blocking_calls([has_gil] { ++(has_gil() != 0 ? blocked_with_gil : blocked_without_gil); });
}
int blocking_calls(bool with_gil) { return with_gil ? blocked_with_gil : blocked_without_gil; }
void keep_busy(CUstream stream) { machine->keep_busy(stream, 1000); }
void synchronize(CUstream stream) { machine->synchronize(stream); }
void fill(CUstream stream, void* pointer, std::size_t bytes, unsigned value) {
  machine->write(stream, pointer, bytes, value);
}
void expect(CUstream stream, void* pointer, std::size_t bytes, unsigned value) {
  machine->expect(stream, pointer, bytes, value);
}
void begin_capture(CUstream stream) { machine->begin_capture(stream); }
CUgraph end_capture(CUstream stream) { return machine->end_capture(stream); }
void launch(CUgraph graph, CUstream stream) { machine->launch(graph, stream); }
void destroy_graph(CUgraph graph) { machine->destroy_graph(graph); }
bool can_reach(int device, void* pointer) { return machine->can_reach(device, pointer); }
int calls(const char* symbol) { return static_cast<int>(machine->calls(symbol)); }

/// Prints them too.
int count_violations() {
  const auto violations = machine->take_all_violations();
  for (const std::string& violation : violations) std::fprintf(stderr, "%s\n", violation.c_str());
  return static_cast<int>(violations.size());
}
}
