// Small programs that use memory as real ones do: on several streams, with the GPU behind the CPU. The tests
// and the benchmarks run them on any allocator.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

struct CUstream_st;

namespace cupool::patterns {

using stream = CUstream_st*;

/// An allocator on a machine.
class stage {
 public:
  virtual ~stage() = default;

  /// Null if it is refused.
  virtual void* allocate(stream on, std::size_t bytes) = 0;
  virtual void deallocate(stream on, void* pointer, std::size_t bytes) = 0;

  /// Lasts as long as the stage, unless it is destroyed.
  virtual stream new_stream() = 0;
  virtual void destroy(stream ended) = 0;
  virtual void synchronize(stream awaited) = 0;
  virtual void order_after(stream later, stream earlier) = 0;
  /// Queues a kernel that takes 200 microseconds for each of `length`.
  virtual void work(stream on, unsigned length) = 0;
  /// Runs `body` on a thread that then exits, and gives it that thread's default stream.
  virtual void on_new_thread(const std::function<void(stream)>& body) = 0;
};

struct block {
  void* pointer = nullptr;
  std::size_t bytes = 0;
};

/// A pattern's view of its stage.
class program {
 public:
  stage& machine;
  std::size_t refusals = 0;
  std::size_t pairs = 0;

  explicit program(stage& on) : machine{on} {}

  block get(stream on, std::size_t bytes) {
    void* const pointer = machine.allocate(on, bytes);
    ++(pointer != nullptr ? pairs : refusals);
    return pointer != nullptr ? block{pointer, bytes} : block{};
  }

  /// Leaves `item` empty, and ignores an empty one.
  void put(stream on, block& item) {
    if (item.pointer != nullptr) machine.deallocate(on, item.pointer, item.bytes);
    item = {};
  }

  void put_all(stream on, std::vector<block>& items) {
    for (block& item : items) put(on, item);
    items.clear();
  }

  void scratch(stream on, std::size_t bytes, int times = 1) {
    for (block item; times > 0; --times) put(on, item = get(on, bytes));
  }
};

/// It frees all that it allocates, but may leave work queued.
struct pattern {
  std::string name;
  std::function<void(program&)> run;
  /// The peak of the driver's pool at full size, on an H100 with driver 580.
  std::size_t driver_mebibytes = 0;
  std::size_t limit = 0;  ///< The pool's `max_pool_size`.
};

/// With the large sizes divided by `shrink`.
std::vector<pattern> all_patterns(std::size_t shrink = 1);

/// The seed chooses the streams, the sizes, how blocks pass between streams and how often the CPU waits.
pattern random_pattern(std::uint64_t seed);

}  // namespace cupool::patterns
