// The property test relies on `validate` to notice a damaged cache.
#include <core/probe.hpp>
#include <core/simulated.hpp>

using namespace cupool;
using namespace cupool::test;

TEST_CASE("validate names the rule that a damaged cache breaks") {
  checked_machine machine;
  const subject pool{{kind::device, true}};
  CUstream other = machine.create_stream();
  machine.keep_busy(other, 1000);
  void* const p = pool.allocate(cpu, MiB);
  pool.free(other, p);
  CHECK_NOTHROW(pool.access().validate());

  // Exchanges one field with `value`, in the freeing stream's heap or in the block that waits for it.
  const auto broken = [&](auto field, auto value, const char* rule) {
    const auto exchange = [&](detail::cache_core& cache) CUPOOL_LOCKED {
      detail::stream_heap& heap = cache.heaps.all().back();
      std::swap(field(heap, *heap.holds.front().item), value);
    };
    inside(pool, exchange);
    CHECK_THROWS_SAYING(pool.access().validate(), std::logic_error, rule);
    inside(pool, exchange);
  };
  broken([](auto&, auto& block) -> auto& { return block.hold_count; }, 0U, "counts each of its holds");
  broken([](auto&, auto& block) -> auto& { return block.stamp; }, 1U, "only finished memory");
  broken([](auto&, auto& block) -> auto& { return block.parent->transient; }, true, "the store's totals");
  broken([](auto& heap, auto&) CUPOOL_LOCKED -> auto& { return heap.allowance; }, MiB, "allowances add up");
  broken([](auto& heap, auto&) CUPOOL_LOCKED -> auto& { return heap.holds.front().epoch; }, std::uint64_t{0},
         "pending epochs");
  broken([](auto& heap, auto&) CUPOOL_LOCKED -> auto& { return heap.role; }, detail::heap_role::retired,
         "only while it serves a stream");
}
