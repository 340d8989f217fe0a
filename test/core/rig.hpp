// What a test can do to a machine. rig_gpu.cu does it with kernels that check data; rig_simulated.cpp on the
// simulated driver, which checks happens-before as well.
#pragma once

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace cupool::test {

/// Stands for the CPU where a stream is asked for.
inline constexpr std::nullptr_t cpu = nullptr;

/// Must outlive the test's pools. Thread-safe.
class rig {
 public:
  /// A graph, or an executable made from one.
  struct graph {
    void* handle = nullptr;
    bool executable = false;
  };

  /// The edges that fire while their kernel still runs.
  enum class early_edge { programmatic, launch_completion };
  enum class context_kind { regular, green };

  static bool available();

  rig();
  rig(const rig&) = delete;
  rig& operator=(const rig&) = delete;
  ~rig();

  /// Lasts as long as the rig, unless it is destroyed.
  CUstream stream(bool blocking = false);
  void destroy(CUstream stream);
  void synchronize(CUstream stream);
  /// Makes `stream` wait for what `other` has queued, joining its capture if it has one.
  void wait(CUstream stream, CUstream other);
  /// Makes the primary context current.
  void adopt_thread();

  /// Makes a new context current. Its streams must be destroyed before it is.
  CUcontext enter_new_context(context_kind which);
  void enter(CUcontext context);
  void destroy(CUcontext context);
  /// Runs `call` as a host function on `stream`, and waits for it.
  void host_function(CUstream stream, const std::function<void()>& call);

  /// Queues a kernel that ends by itself, long after any work that races with it. 100 is about 20 ms.
  void busy(CUstream stream, unsigned length = 100);
  /// Queues a kernel that ends at `unblock`, or after some seconds. About a thousand calls fit behind it.
  void block(CUstream stream);
  void unblock();
  [[nodiscard]] bool is_busy(CUstream stream);

  void write(CUstream stream, void* pointer, std::size_t bytes, std::uint8_t value);
  /// Other data shows in `faults`.
  void expect(CUstream stream, const void* pointer, std::size_t bytes, std::uint8_t value);
  void copy(CUstream stream, void* to, const void* from, std::size_t bytes, std::uint8_t expected);

  void begin_capture(CUstream stream, bool global = true);
  /// The handle is null if the capture was invalidated.
  graph end_capture(CUstream stream);
  /// In a capture: a kernel that checks the data long after it has started. `waiter` waits only for that
  /// start.
  void expect_late(CUstream stream, const void* pointer, std::uint8_t value, CUstream waiter, early_edge how);
  /// In a capture: a kernel that touches nothing, with or without programmatic stream serialisation.
  void empty_kernel(CUstream stream, bool programmatic = false);
  /// In a capture: makes the stream's next kernel wait only for the start of its last.
  void weaken_dependencies(CUstream stream);
  graph clone(graph original);
  graph instantiate(graph original);
  /// Returns the executable, which now runs `definition`.
  graph update(graph executable, graph definition);
  void launch(graph executable, CUstream stream);
  void destroy(graph item);

  /// Nothing else here works again before `restart_device`.
  void reset_device();
  void restart_device();
  void raise_sticky_error();
  [[nodiscard]] bool is_managed(const void* pointer);
  /// Zero on the GPU, where they cannot be counted.
  [[nodiscard]] std::uint64_t driver_calls();

  /// For what the driver does on a thread of its own.
  bool eventually(const std::function<bool()>& condition);
  /// Waits for all work. Empty if nothing went wrong.
  [[nodiscard]] std::string faults();

 private:
  struct state;
  std::unique_ptr<state> state_;
};

}  // namespace cupool::test
