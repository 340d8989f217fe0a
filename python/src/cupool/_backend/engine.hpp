// What the package's library offers the PyTorch backend. The library knows nothing of PyTorch's headers, and
// the backend, which may be built on the user's machine, nothing of cupool's. So this uses only standard
// types whose layout no compiler flag changes.
#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

struct CUstream_st;

namespace cupool::python {

/// PyTorch's MempoolId_t.
using pool_id = std::pair<unsigned long long, unsigned long long>;
inline constexpr pool_id no_private_pool{0, 0};

/// A stack trace of PyTorch's, or null.
using call_site = std::shared_ptr<void>;

struct torch_stream {
  CUstream_st* handle = nullptr;
  int device = 0;
  /// PyTorch never destroys its own streams. Any other may be gone once the call that was given it returns.
  bool lasts = true;
};

struct counter {
  std::int64_t current = 0, peak = 0, added = 0, removed = 0;

  void change(std::int64_t by) noexcept {
    (by > 0 ? added : removed) += by > 0 ? by : -by;
    peak = std::max(peak, current += by);
  }
};

/// A small block has at most 1 MiB, and a small segment is for such blocks.
struct counters {
  counter all, small, large;

  void change(bool is_small, std::int64_t by) noexcept {
    all.change(by);
    (is_small ? small : large).change(by);
  }
};

struct figures {
  counters live_blocks, live_bytes, requested_bytes;
  counters active_blocks, active_bytes;  ///< Live, or freed and waiting for another stream.
  counters segments, reserved_bytes;
  counters scraps, scrap_bytes;  ///< Free memory that its live neighbours keep reserved.
  counter acquisitions;          ///< Stretches that came from the driver, or from a user's allocator.
  counter on_device;             ///< Of the reserved bytes.
  std::int64_t retries = 0, failures = 0, device_waits = 0;
  std::vector<std::pair<pool_id, counters>> reserved_by_pool;
};

struct block_report {
  enum class status { live, pending, free };

  std::size_t size = 0, requested = 0;
  status state = status::free;
  call_site site{};
};

struct segment_label {
  pool_id pool = no_private_pool;
  CUstream_st* stream = nullptr;
  bool small = false;
  /// One allocation, which neither grows nor moves. Any other segment is a stretch of pages.
  bool fixed = false;
};

struct live_block {
  int device;
  std::size_t requested;
  segment_label label;
  call_site site;
};

struct segment_report {
  std::uintptr_t address;
  std::size_t size;
  segment_label label;
  std::int32_t serial;
  std::vector<block_report> blocks;
};

struct event {
  enum class kind { allocated, free_requested, free_completed, segment_added, segment_removed, snapshot };

  kind what;
  std::uintptr_t address;
  std::size_t size;
  segment_label label;
  const call_site& site;
};

struct listener {
  /// Runs under the lock of that memory's books, so it must not call the engine.
  virtual void hear(int device, const event& heard) noexcept = 0;

 protected:
  ~listener() = default;
};

struct request {
  std::size_t bytes = 0;
  torch_stream stream{};
  call_site site{};
  void* address = nullptr;       ///< If not null, the block must start there.
  bool fixed = false;            ///< It must lie in memory from `cudaMalloc`, or from a user's allocator.
  const void* caller = nullptr;  ///< Where the allocator returns to.
};

/// A block that was just allocated or freed, and its pool's totals after that.
struct receipt {
  void* pointer = nullptr;
  int device = 0;
  std::size_t size = 0, live_bytes = 0, reserved_bytes = 0;
  bool grew = false;  ///< Only for pinned memory.
};

/// Where fixed segments come from: `cudaMalloc`, or a user's allocator under a MemPool.
struct segment_source {
  virtual ~segment_source() = default;
  /// Null if there is no room.
  virtual void* allocate(std::size_t bytes) = 0;
  virtual void release(void* base) = 0;
};

/// The live blocks of a private pool at one moment.
struct checkpoint {
  virtual ~checkpoint() = default;
};

struct restoration {
  std::vector<void*> freed, allocated;
};

/// For another process. A handle of 64 bytes is `cudaIpcGetMemHandle`'s.
struct shared_block {
  std::vector<char> handle;
  std::ptrdiff_t offset;
};

/// The device memory of one GPU, or the pinned memory near it.
class memory_books {
 public:
  virtual figures read_figures() = 0;
  virtual void reset_peaks() = 0;
  virtual void reset_totals() = 0;
  /// Of one private pool, or else of all memory. A listener hears of it while nothing can change.
  virtual std::vector<segment_report> snapshot(pool_id only) = 0;

 protected:
  ~memory_books() = default;
};

/// The private pools of one GPU.
class private_memory {
 public:
  /// Takes a reference. A pool that this creates is a MemPool, and has fixed segments.
  virtual void retain(pool_id pool, const std::shared_ptr<segment_source>& source) = 0;
  virtual void release(pool_id pool) = 0;
  virtual int references_to(pool_id pool) = 0;
  virtual void offer_in_shortages(pool_id pool, bool offered) = 0;
  virtual void keep_segments_whole(pool_id pool) = 0;

  /// Whether a capture reuses a block that was given to `record_stream`, once its own stream has waited for
  /// the others.
  virtual void follow_captures(bool wanted) = 0;
  /// Takes a reference, and sends the pool the allocations on streams that `accepts`. The newest route wins.
  virtual void begin_route(pool_id pool, std::function<bool(CUstream_st*)> accepts) = 0;
  /// The route that was just begun is that of a capture on `stream`.
  virtual void mark_capture(pool_id pool, torch_stream stream) = 0;
  virtual void end_route(pool_id pool) = 0;

  virtual std::vector<void*> live_blocks_of(pool_id pool) = 0;
  virtual std::shared_ptr<checkpoint> save(pool_id pool) = 0;
  virtual restoration restore(const checkpoint& saved) = 0;

 protected:
  ~private_memory() = default;
};

class device_memory : public memory_books {
 public:
  /// Throws a `std::bad_alloc` if there is no room. Takes any size but zero.
  virtual receipt allocate(const request& wanted) = 0;
  /// The most that one more block could have.
  virtual std::size_t largest_request() = 0;
  /// Applies beside `max_pool_size`.
  virtual void set_limit(std::size_t bytes) = 0;
  virtual private_memory& pools() noexcept = 0;

 protected:
  ~device_memory() = default;
};

/// What the engine asks of PyTorch.
struct torch_calls {
  /// Frees the tensors that other processes have finished with, and says whether there were any.
  bool (*collect_sent_tensors)() = nullptr;
  /// The calling thread's. Empty if that thread is ending.
  std::optional<torch_stream> (*current_stream)(int device) = nullptr;
  /// `cudaMalloc` and `cudaFree` themselves, which libraries interpose.
  std::shared_ptr<segment_source> runtime{};
};

/// Thread-safe. Misuse and driver failures throw a `std::exception`.
class engine {
 public:
  /// Comes first.
  virtual void start(const torch_calls& calls) = 0;
  /// Null is none.
  virtual void set_listeners(listener* for_devices, listener* for_pinned) = 0;
  /// From now on, all new device memory is in fixed segments, and snapshots show no other.
  virtual void allow_registration() = 0;

  /// The graphs' pools that are still to be made get fixed segments.
  virtual void fix_graph_memory() = 0;
  /// Follows the end of a capture on the calling thread, of which PyTorch may not have told.
  virtual void notice_ended_captures() = 0;

  /// Starts the device's context.
  virtual device_memory& device(int index) = 0;
  /// Null if nothing was allocated there yet.
  virtual device_memory* find_device(int index) = 0;
  virtual void let_peer_in(int device, int peer) = 0;
  /// Empty once CUDA may no longer be called.
  virtual std::optional<receipt> free(void* pointer, const call_site& site) = 0;
  /// Ignores memory that is in no live block.
  virtual void record_stream(const void* pointer, torch_stream stream) = 0;
  /// The one around `pointer`, if any.
  virtual std::optional<live_block> describe(const void* pointer) = 0;
  /// The segment that has a live block.
  virtual std::pair<void*, std::size_t> segment_around(const void* pointer) = 0;
  /// For one private pool, or else for all memory. Does nothing during a capture.
  virtual void empty_cache(pool_id only) = 0;

  virtual shared_block share(const void* pointer) = 0;
  /// Null if the handle is not one of pages. The last owner waits for the device.
  virtual std::shared_ptr<void> open_shared(const std::vector<char>& handle, int device) = 0;

  /// If the request's stream is capturing, that graph keeps the block.
  virtual receipt allocate_pinned(const request& wanted) = 0;
  virtual void free_pinned(void* pointer, const call_site& site) = 0;
  /// False unless `pointer` is in a live pinned block.
  virtual bool record_pinned(const void* pointer, torch_stream stream) = 0;
  virtual void empty_pinned_cache() = 0;
  virtual std::vector<memory_books*> pinned_books() = 0;

 protected:
  ~engine() = default;
};

}  // namespace cupool::python
