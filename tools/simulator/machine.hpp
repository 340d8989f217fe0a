// A simulated CUDA driver, for the real library code to run on where there is no GPU.
//
// Time is counted in steps, and passes only when the host waits or `advance` is called. Work is checked
// against happens-before and not against time, so a race is found even when its timing would have hidden it.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

namespace cupool::simulator {

struct gpu_description {
  std::size_t memory = std::size_t{80} << 30;
  int numa_node = 0;
  bool concurrent_managed_access = true;
  bool memory_pools = true;
  bool peer_access = true;
  bool numa_memory_pools = true;
  bool host_memory_pools = true;
  bool fabric_handles = false;
  bool virtual_memory = true;
  bool registered_memory = true;
  bool decompression = false;
  bool host_pages = true;  ///< Whether it can map pages of host memory.
};

struct machine_description {
  std::vector<gpu_description> gpus{1};
  std::string numa_nodes = "0";
  std::vector<int> refused_nodes{};
  int driver_version = 13000;
  std::size_t most_pools = 400;                      ///< Before address space runs out.
  std::size_t address_space = std::size_t{1} << 46;  ///< For pages, in all.
  std::size_t largest_range = SIZE_MAX;              ///< Of that, in one reservation.
  bool host_decompression = true;                    ///< Whether a pool on no node may ask for it.
  std::size_t host_room = std::size_t{1} << 40;      ///< For host pages, and for the backups of a sleep.
  unsigned cores = 1;
  bool recycle_stream_handles = true;
  /// Off, only streams and the pools' sizes are simulated, which is quicker.
  bool check_order = true;
  /// Off, pinned and managed addresses cannot be dereferenced either, and such pools can pass 4 GiB.
  bool host_pages = true;
  /// How far the GPU can fall behind: `keep_busy` then lets time pass until its stream has only this many
  /// steps left.
  std::uint64_t longest_lag = UINT64_MAX;
  /// On, the legacy stream follows the per-thread ones. The driver does that, but the cache must not rely on
  /// it.
  bool implicit_order = false;
};

/// It leaves out the pools that no GPU can reach, such as the order oracle's.
struct census {
  std::size_t streams = 0, events = 0, pools = 0, allocations = 0, user_objects = 0;
  std::size_t ranges = 0, pages = 0, mappings = 0, page_bytes = 0, host_page_bytes = 0;
  std::size_t copied_bytes = 0;
};

/// What a graph's edge waits for. Only a plain one waits for its node to end.
enum class edge : unsigned char {
  plain = CU_GRAPH_KERNEL_NODE_PORT_DEFAULT,
  programmatic = CU_GRAPH_KERNEL_NODE_PORT_PROGRAMMATIC,
  launch_completion = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER,
};

struct world;

/// Whether the calling thread is inside one of the simulated driver's entry points.
bool is_in_driver_call() noexcept;

/// Replaces the driver for as long as it lives, and must outlive every pool. The thread that makes it starts
/// on device 0. Only pinned and managed addresses can be dereferenced. Thread-safe.
///
/// A driver call that can block is a violation if its thread holds a pool's mutex.
class machine {
 public:
  explicit machine(const machine_description& description = {});
  machine(const machine&) = delete;
  machine& operator=(const machine&) = delete;
  ~machine();

  /// -1 leaves the calling thread with no context.
  void set_device(int device);
  [[nodiscard]] int device();
  void reset_device(int device);

  /// On the current device. Neither becomes current.
  CUcontext create_context();
  CUcontext create_green_context();
  void set_context(CUcontext context);
  /// Takes its streams and events with it. A regular context's work ends first; a green one's runs on.
  void destroy_context(CUcontext context);

  CUstream create_stream(bool blocking = false);
  void destroy_stream(CUstream stream);
  void synchronize(CUstream stream);
  void synchronize_all();
  /// Makes `stream` wait for what `other` has queued. If `other` captures, `stream` joins that capture.
  /// Outside a capture, only a plain edge orders anything.
  void wait(CUstream stream, CUstream other, edge how = edge::plain);
  void keep_busy(CUstream stream, std::uint64_t steps);
  /// Like `keep_busy`, but the stream's launch queue then fills up, and calls block until `advance` ends the
  /// work.
  void back_up(CUstream stream, std::uint64_t steps);
  /// Runs `call` on its thread, just as a host function would: the driver refuses what it refuses there.
  void as_host_function(const std::function<void()>& call);
  [[nodiscard]] bool is_busy(CUstream stream);
  void advance(std::uint64_t steps);

  /// Kernels, or with a null stream the CPU. A race, a wrong value, or memory that is not allocated or mapped
  /// is a violation. Two addresses of one page are the same memory.
  void write(CUstream stream, void* pointer, std::size_t bytes, std::uint32_t value);
  void expect(CUstream stream, const void* pointer, std::size_t bytes, std::uint32_t value);
  /// A violation unless a new owner on `stream`, or on any stream if it is null, could use the memory now.
  void expect_unused(CUstream stream, const void* pointer, std::size_t bytes);

  // These take an address in any device memory.
  [[nodiscard]] bool can_reach(int device, const void* pointer);
  [[nodiscard]] bool can_write(int device, const void* pointer);
  [[nodiscard]] bool can_decompress(const void* pointer);
  [[nodiscard]] bool is_on_host_page(const void* pointer);
  /// For plain allocations: the node of pinned memory, or the location's id for managed memory. -1 if none
  /// was asked for.
  [[nodiscard]] int preferred_place(const void* pointer);
  [[nodiscard]] bool is_managed(const void* pointer);

  /// Captures in global mode.
  void begin_capture(CUstream stream);
  /// Null if the capture was invalidated. Every stream that had joined leaves it.
  CUgraph end_capture(CUstream stream);
  /// As cuStreamUpdateCaptureDependencies does when it is given no nodes.
  void clear_capture_dependencies(CUstream stream);
  /// As that call does when it is given the stream's own dependencies with other edge data.
  void weaken_capture_dependencies(CUstream stream, edge how);
  /// Captures a kernel that touches no memory. Programmatic stream serialisation gives it programmatic edges.
  void capture_kernel(CUstream stream, edge how = edge::plain);
  void launch(CUgraph graph, CUstream stream);
  /// Stands for a clone or an executable: it takes one more `destroy_graph`.
  void retain_graph(CUgraph graph);
  void destroy_graph(CUgraph graph);

  /// `count` calls of `symbol` fail, after the next `spared` ones.
  void fail(const std::string& symbol, CUresult error, int count = 1, int spared = 0);
  /// About one call in `one_in` fails, and more of the rare ones, but never two within `spacing` calls. Zero
  /// stops it.
  void fail_randomly(std::uint64_t seed, unsigned one_in, unsigned spacing);
  void set_host_room(std::size_t bytes);
  /// Every call that involves the GPU fails until the device is reset.
  void raise_sticky_error();

  /// Runs `step` at the start of each driver call that can block, as if the caller had been held up there.
  void before_blocking_calls(std::function<void()> step);

  [[nodiscard]] std::uint64_t calls(const std::string& symbol);
  [[nodiscard]] std::uint64_t calls();
  /// The symbols that have been made to fail.
  [[nodiscard]] std::vector<std::string> failed_symbols();
  [[nodiscard]] census count();
  /// Races, dead handles and other misuse since the last call.
  std::vector<std::string> take_violations();
  /// Ends the default pools, and waits for the remains of all ended ones.
  void end_pools();

 private:
  std::unique_ptr<world> world_;
};

}  // namespace cupool::simulator
