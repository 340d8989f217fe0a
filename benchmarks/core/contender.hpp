// How an allocator takes part in the comparison. The loop is compiled for each one, with no indirect call in
// it.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <trace_reader.hpp>
#include <vector>

namespace cupool::bench {

using replay::event;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

enum class memory { device, pinned, managed, pinned_sync };

/// One thread's streams and blocks.
struct session {
  std::vector<cudaStream_t> streams;
  std::vector<void*> blocks;
  void (*use)(void* block, cudaStream_t stream) = nullptr;  ///< Called after each allocation.
};

struct allocator {
  virtual ~allocator() = default;
  virtual void run(const event* first, const event* last, session& state) = 0;
  /// Zero if it does not say.
  virtual std::size_t peak_reserved_bytes() = 0;
};

struct contender {
  std::string name;
  memory kind;
  bool can_cross;
  /// `crossing` says that blocks are freed on another stream than they were allocated on.
  std::unique_ptr<allocator> (*make)(bool crossing);
};

/// The defaults for a class that has `allocate(stream, bytes)` and `deallocate(stream, pointer, bytes)`.
struct basic_calls {
  /// Whether it can safely free on another stream, and whether it is being asked to.
  static constexpr bool can_cross = true;
  bool crossing = false;

  static std::size_t peak_reserved_bytes() { return 0; }
};

template <class Calls>
class looping_allocator final : public allocator {
 public:
  explicit looping_allocator(bool crossing) { calls_.crossing = crossing; }

  void run(const event* first, const event* last, session& state) override {
    void** const blocks = state.blocks.data();
    const cudaStream_t* const streams = state.streams.data();
    const auto use = state.use;
    for (; first != last; ++first) {
      void*& block = blocks[first->slot];
      if (first->is_free) {
        calls_.deallocate(streams[first->stream], block, first->bytes);
      } else {
        block = calls_.allocate(streams[first->stream], first->bytes);
        if (use != nullptr) use(block, streams[first->stream]);
      }
    }
  }

  std::size_t peak_reserved_bytes() override { return calls_.peak_reserved_bytes(); }

 private:
  Calls calls_;
};

template <class Calls>
contender make_contender(std::string name, memory kind = memory::device) {
  return {std::move(name), kind, Calls::can_cross, [](bool crossing) -> std::unique_ptr<allocator> {
            return std::make_unique<looping_allocator<Calls>>(crossing);
          }};
}

/// cupool, the driver's allocators and the floor.
std::vector<contender> built_in_contenders();

}  // namespace cupool::bench

/// What each peer's module defines.
extern "C" __attribute__((visibility("default"))) void add_peers(std::vector<cupool::bench::contender>& all);
