// Buffers that change their size, on every backing and on other resources.
#include <core/steps.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

using bytes = unique_buffer<std::uint8_t>;

/// Only what this CCCL asks of a resource, over a pool. CCCL's references need one that can be copied.
template <bool Ordered, bool Copyable = false>
struct foreign_resource {
  const subject* pool;
  std::size_t outstanding = 0;
  std::conditional_t<Copyable, int, std::unique_ptr<int>> limits_copies{};

  void* take(CUstream stream, std::size_t count) {
    return outstanding += count, pool->allocate(stream, count);
  }
  void give(CUstream stream, void* block, std::size_t count) {
    outstanding -= count, pool->free(stream, block);
  }

#if CUPOOL_CCCL_AT_LEAST(3, 1)
  void* allocate_sync(std::size_t n, std::size_t) { return take(cpu, n); }
  void deallocate_sync(void* p, std::size_t n, std::size_t) noexcept { give(cpu, p, n); }
  template <bool On = Ordered, std::enable_if_t<On, int> = 0>
  void* allocate(cuda::stream_ref s, std::size_t n, std::size_t) {
    return take(s.get(), n);
  }
  void deallocate(cuda::stream_ref s, void* p, std::size_t n, std::size_t) noexcept { give(s.get(), p, n); }
#else
  void* allocate(std::size_t n, std::size_t) { return take(cpu, n); }
  void deallocate(void* p, std::size_t n, std::size_t) { give(cpu, p, n); }
  template <bool On = Ordered, std::enable_if_t<On, int> = 0>
  void* allocate_async(std::size_t n, std::size_t, cuda::stream_ref s) {
    return take(s.get(), n);
  }
  void deallocate_async(void* p, std::size_t n, std::size_t, cuda::stream_ref s) { give(s.get(), p, n); }
#endif
  bool operator==(const foreign_resource& other) const { return this == &other; }
  bool operator!=(const foreign_resource& other) const { return this != &other; }
  friend void get_property(const foreign_resource&, cuda::mr::device_accessible) noexcept {}
};

#if CUPOOL_CCCL_AT_LEAST(3, 1)
using reference = cuda::mr::resource_ref<cuda::mr::device_accessible>;
#else
using reference = cuda::mr::async_resource_ref<cuda::mr::device_accessible>;
#endif

/// Gives each step of a buffer's growth a value of its own.
struct filled {
  rig& gpu;
  bytes buffer;
  std::vector<std::size_t> ends{};

  void grow_to(std::size_t count) {
    const std::size_t before = ends.empty() ? 0 : ends.back();
    buffer.resize(count);
    ends.push_back(count);
    gpu.write(buffer.stream().get(), buffer.data() + before, count - before, ends.size());
  }

  void check() {
    for (std::size_t step = 0, start = 0; step < ends.size() && start < buffer.size(); start = ends[step++])
      gpu.expect(buffer.stream().get(), buffer.data() + start, std::min(ends[step], buffer.size()) - start,
                 step + 1);
  }
};

}  // namespace

TEST_CASE("a buffer keeps its elements through every change of size, and waits for nothing") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const subject pool{which};
  CUstream stream = gpu.stream(), other = gpu.stream();
  filled data{gpu, {stream, pool.resource(), 0}};
  gpu.block(stream);
  for (const std::size_t count : {std::size_t{100}, 5 * KiB, 2 * MiB + 1, 2 * MiB + 2, 5 * MiB})
    data.grow_to(count);
  data.buffer.reserve(6 * MiB);
  CHECK((data.buffer.size() == 5 * MiB && data.buffer.capacity() == 6 * MiB));
  for (const std::size_t count : {3 * MiB + 7, 3 * KiB}) {
    const void* const before = data.buffer.data();
    data.buffer.resize(count);
    CHECK(data.buffer.data() == before);
    data.buffer.shrink_to_fit();
    CHECK(data.buffer.capacity() == count);
    CHECK(pool.statistics().live_bytes == detail::round_up(count, 256));
    data.check();
  }
  CHECK((!pool.caches() || gpu.is_busy(stream)));
  data.buffer.resize(0);
  data.buffer.shrink_to_fit();
  CHECK(data.buffer.data() == nullptr);
  check_new_owner(gpu, pool, other, 2 * MiB);
}

TEST_CASE("a buffer with capacity but no elements still orders its streams") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  CUstream first = gpu.stream(), second = gpu.stream();
  bytes buffer{first, pool.resource(), size};
  write_late(gpu, first, buffer.data());
  buffer.resize(0);
  buffer.set_stream(second);
  buffer.resize(size);
  gpu.write(second, buffer.data(), size, 7);
  CHECK(gpu.faults() == nothing);
  gpu.expect(second, buffer.data(), size, 7);
}

TEST_CASE("on pages, a buffer that doubles reserves little more than its last size", "[moves]") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  CUstream stream = gpu.stream();
  const bool crowded = GENERATE(false, true);
  std::vector<bytes> neighbours;
  neighbours.emplace_back(stream, pool.resource(), 3 * MiB + 512);
  filled data{gpu, {stream, pool.resource(), 0}};
  gpu.busy(stream);
  for (std::size_t count = MiB; count <= 512 * MiB; count *= 2) {
    data.grow_to(count);
    if (!crowded) continue;
    gpu.write(stream, neighbours.emplace_back(stream, pool.resource(), 3 * MiB + 512).data(), 3 * MiB, 99);
  }
  data.check();
  for (std::size_t i = 1; i < neighbours.size(); ++i) gpu.expect(stream, neighbours[i].data(), 3 * MiB, 99);
  const pool_statistics now = pool.statistics();
  CHECK(now.peak_live_bytes == now.live_bytes);
  CHECK(now.peak_reserved_bytes <= now.live_bytes + 32 * MiB);
  pool.access().validate();
  neighbours.clear();
  data.buffer.reset();
  check_new_owner(gpu, pool, gpu.stream(), 32 * MiB);
}

TEST_CASE("on pages, a block that moves keeps both ends, which share their pages with its neighbours") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  CUstream stream = gpu.stream();
  constexpr std::size_t beside = 33 * MiB, before = 200 * MiB;
  pool.free(stream, pool.allocate(stream, before + 2 * beside));
  void* const below = pool.allocate(stream, beside);
  void* block = pool.allocate(stream, before);
  void* const above = pool.allocate(stream, beside);
  gpu.write(stream, block, before, 5);
  const void* const old = block;
  REQUIRE(pool.resize(stream, block, before, 2 * before));
  CHECK(block != old);
  gpu.expect(stream, block, before, 5);
  for (void* live : {below, block, above}) pool.free(stream, live);
}

TEST_CASE("on pages, a buffer grows to nearly all of a limit, and a refusal leaves it whole") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages, capped_at(256 * MiB));
  CUstream stream = gpu.stream(), other = gpu.stream();
  filled data{gpu, {stream, pool.resource(), 0}};
  data.grow_to(128 * MiB);
  const bytes neighbour{stream, pool.resource(), 2 * MiB};
  bytes pending{other, pool.resource(), 100 * MiB};
  write_late(gpu, other, pending.data(), 100 * MiB);
  pending.reset();
  data.grow_to(240 * MiB);
  CHECK_THROWS_AS(data.buffer.resize(256 * MiB), out_of_memory);
  CHECK_THROWS_AS(data.buffer.resize(SIZE_MAX), out_of_memory);
  CHECK(data.buffer.capacity() == 240 * MiB);
  data.check();
}

TEST_CASE("a buffer that changes its size leaves a second stream the memory that it still reads") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream owner = gpu.stream(), reader = gpu.stream();
  const bool reader_allocates = GENERATE(false, true);
  filled data{gpu, {reader_allocates ? reader : owner, pool.resource(), 0}};
  data.grow_to(32 * MiB);
  const bytes neighbour{data.buffer.stream(), pool.resource(), 2 * MiB};
  data.buffer.set_stream(owner);
  gpu.wait(reader, owner);
  gpu.busy(reader);
  gpu.expect(reader, data.buffer.data(), 32 * MiB, 1);
  data.buffer.record_use(reader);
  data.buffer.resize(GENERATE(4 * MiB, 64 * MiB));
  data.buffer.shrink_to_fit();
  data.check();
  data.buffer.reset();
  for (const std::size_t count : {24 * MiB, 64 * MiB}) {
    bytes next{owner, pool.resource(), count};
    gpu.write(owner, next.data(), count, 9);
  }
}

TEST_CASE("on pages, a buffer that was bound to another stream still grows in its own pages") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  filled data{gpu, {gpu.stream(), pool.resource(), 0}};
  data.grow_to(128 * MiB);
  data.buffer.set_stream(gpu.stream());
  data.grow_to(256 * MiB);
  data.check();
  CHECK(pool.statistics().peak_reserved_bytes <= 260 * MiB);
}

TEST_CASE("a buffer grows inside a capture") {
  checked_rig gpu;
  const subject pool = cached_device_pool();
  CUstream stream = gpu.stream();
  gpu.begin_capture(stream);
  {
    filled data{gpu, {stream, pool.resource(), 0}};
    for (const std::size_t count : {KiB, 2 * MiB, 5 * MiB}) data.grow_to(count);
    data.check();
  }
  const rig::graph graph = finish(gpu, stream);
  gpu.launch(graph, stream);
  gpu.destroy(graph);
}

TEST_CASE("a buffer takes a pool, anyone's resource or a reference, and frees in stream order there too") {
  checked_rig gpu;
  const subject pool{{kind::device, true}};
  CUstream stream = gpu.stream(), reader = gpu.stream(), next = gpu.stream();
  foreign_resource<true> ordered{&pool};
  foreign_resource<false> synchronous{&pool};
  foreign_resource<true, true> referred{&pool};
  filled data{gpu, {}};
  const int given = GENERATE(0, 1, 2, 3);
  if (given == 0) data.buffer = {stream, pool.pool(), 0};
  if (given == 1) data.buffer = {stream, ordered, 0};
  if (given == 2) data.buffer = {stream, reference{referred}, 0};
  if (given == 3) data.buffer = {stream, synchronous, 0};
  data.grow_to(KiB);
  data.grow_to(size);
  CHECK(pool.pool().owns(data.buffer.data()));
  data.check();

  const int declared = GENERATE(0, 1, 2);
  if (declared == 1) data.buffer.record_stream(reader);
  gpu.wait(reader, stream);
  gpu.busy(declared == 0 ? stream : reader, 25);
  gpu.write(declared == 0 ? stream : reader, data.buffer.data(), size, 0xee);
  if (declared == 2) data.buffer.record_use(reader);
  data.buffer.reset();
  CHECK(ordered.outstanding + referred.outstanding + synchronous.outstanding == 0);
  check_new_owner(gpu, pool, GENERATE(false, true) ? stream : next);
}

TEST_CASE("a buffer with no resource takes the default pool, unless it has let go of another") {
  checked_rig gpu;
  bytes given{gpu.stream(), KiB}, empty;
  empty.resize(KiB);
  CHECK((default_device_pool().owns(given.data()) && default_device_pool().owns(empty.data())));
  const bytes taken = std::move(given);
  empty.reset();
  CHECK_THROWS_SAYING(empty.resize(1), std::invalid_argument, "reset or moved from");
  // NOLINTNEXTLINE(bugprone-use-after-move)
  CHECK_THROWS_SAYING(given.resize(1), std::invalid_argument, "reset or moved from");
  empty = {};
  empty.resize(1);
}

TEST_CASE("a buffer on a synchronous resource is refused in a capture, which stays intact") {
  checked_rig gpu;
  const recorded_invalid_frees complaints;
  const subject pool{{kind::device, true}};
  foreign_resource<false> synchronous{&pool};
  CUstream stream = gpu.stream();
  bytes earlier{stream, synchronous, KiB};
  void* const block = earlier.data();
  gpu.begin_capture(stream);
  CHECK_THROWS_SAYING(earlier.resize(2 * KiB), std::invalid_argument, "being captured");
  earlier.reset();
  CHECK(recorded_invalid_frees::pointers == std::vector{block});
  gpu.destroy(finish(gpu, stream));
  pool.free(stream, block);
}

TEST_CASE("what a growing buffer leaves of its old pages reaches no other stream ahead of its work") {
  checked_rig gpu;
  const subject pool = cached_pool_on(backing::pages);
  CUstream stream = gpu.stream(), other = gpu.stream();
  const bytes below{stream, pool.resource(), 2 * MiB + 512};
  filled data{gpu, {stream, pool.resource(), 36 * MiB}};
  const bytes above{stream, pool.resource(), 4 * MiB - 512};
  gpu.busy(stream);
  data.grow_to(36 * MiB);
  data.grow_to(72 * MiB);
  data.check();
  std::vector<bytes> next;
  while (next.size() < 4)
    gpu.write(other, next.emplace_back(other, pool.resource(), MiB + 512).data(), MiB, 9);
}
