// A host that has no memory left. This replaces operator new, and so is a program of its own.
#include <core/simulated.hpp>
#include <cstdlib>
#include <new>

using namespace cupool;
using namespace cupool::test;

namespace {

/// The library's allocation of that number fails, counting from 1. Zero is none.
thread_local int failing_allocation = 0;

void* allocate_or_fail(std::size_t bytes, std::size_t alignment) {
  if (failing_allocation != 0 && !simulator::is_in_driver_call()) {
    if (--failing_allocation == 0) throw std::bad_alloc{};
  }
  void* const block = std::aligned_alloc(alignment, detail::round_up(bytes + 1, alignment));
  return block != nullptr ? block : throw std::bad_alloc{};
}

}  // namespace

void* operator new(std::size_t bytes) { return allocate_or_fail(bytes, alignof(std::max_align_t)); }
void* operator new(std::size_t bytes, std::align_val_t alignment) {
  return allocate_or_fail(bytes, static_cast<std::size_t>(alignment));
}
void operator delete(void* block) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*bytes*/) noexcept { std::free(block); }
void operator delete(void* block, std::align_val_t /*alignment*/) noexcept { std::free(block); }
void operator delete(void* block, std::size_t /*bytes*/, std::align_val_t /*alignment*/) noexcept {
  std::free(block);
}

TEST_CASE("a resize that finds no host memory at any step keeps its elements, and leaks nothing") {
  const std::size_t bytes = GENERATE(20 * MiB, 80 * MiB);
  bool has_failed = true;
  for (int step = 1; has_failed; ++step) {
    CAPTURE(bytes, step);
    checked_machine machine;
    const subject pool{on_pages};
    CUstream stream = machine.create_stream();
    pool.free(stream, pool.allocate(stream, 46 * MiB));
    {
      const unique_buffer<char> below{stream, pool.resource(), 3 * MiB};
      unique_buffer<char> buffer{stream, pool.resource(), 40 * MiB};
      const unique_buffer<char> above{stream, pool.resource(), 3 * MiB};
      machine.write(stream, buffer.data(), 40 * MiB, 1);
      failing_allocation = step;
      try {
        buffer.resize(bytes);
        buffer.shrink_to_fit();
      } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the checks below hold either way.
      }
      has_failed = std::exchange(failing_allocation, 0) == 0;
      machine.expect(stream, buffer.data(), 20 * MiB, 1);
      pool.access().validate();
      REQUIRE(pool.statistics().live_bytes == 6 * MiB + buffer.capacity());
    }
    REQUIRE(pool.drains());
  }
}

TEST_CASE("a sleep, a wake or an overflow that finds no host memory at any step loses nothing") {
  bool has_failed = true;
  for (int step = 1; has_failed; ++step) {
    CAPTURE(step);
    checked_machine machine;
    memory_pool_properties properties = capped_at(16 * MiB);
    properties.overflow_size = 16 * MiB;
    const subject pool{on_pages, properties};
    CUstream stream = machine.create_stream();
    void *const kept = pool.allocate(stream, 8 * MiB), *overflowed = nullptr;
    machine.write(stream, kept, 8 * MiB, 1);
    failing_allocation = step;
    try {
      overflowed = pool.allocate(stream, 12 * MiB);
      pool.pool().sleep();
      pool.pool().set_max_pool_size(32 * MiB);
      pool.pool().wake(backups::keep);
    } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): the checks below hold either way.
    }
    has_failed = std::exchange(failing_allocation, 0) == 0;
    pool.pool().wake();
    machine.expect(stream, kept, 8 * MiB, 1);
    if (overflowed != nullptr) machine.write(stream, overflowed, 12 * MiB, 2);
    pool.access().validate();
    pool.free(stream, kept), pool.free(stream, overflowed);
    REQUIRE(pool.drains());
  }
}
