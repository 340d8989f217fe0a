// What the heap promises, one case at a time.
#include <sys/wait.h>
#include <unistd.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <csignal>

#include "fixture.hpp"

using namespace cupool::test;

namespace {

/// Three live blocks of 4 KiB that fill one segment of the first heap.
struct three_blocks : heaps {
  using heaps::heaps;

  block& low = grow(first, 12 * KiB, 4 * KiB);
  block& middle = *first.take(4 * KiB);
  block& high = *first.take(4 * KiB);
  segment& parent = *low.parent;
};

}  // namespace

TEST_CASE("a heap hands out a segment from its start, until it is full") {
  three_blocks h;
  CHECK(h.low.address == h.parent.base);
  CHECK(h.high.address == h.parent.base + 8 * KiB);
  CHECK(h.first.take(granule) == nullptr);
  CHECK(h.first.live_bytes() == 12 * KiB);
  CHECK(h.first.allocations() == 3);
}

TEST_CASE("a freed block merges with free neighbours on both sides") {
  three_blocks h;
  free_now(h.low);
  free_now(h.high);
  CHECK(h.first.take(8 * KiB) == nullptr);
  free_now(h.middle);
  CHECK(h.parent.idle());
  CHECK(h.first.take(12 * KiB) != nullptr);
}

TEST_CASE("segments that touch do not merge") {
  heaps h;
  free_now(h.grow(h.first, 4 * KiB, 4 * KiB));
  free_now(h.grow(h.first, 4 * KiB, 4 * KiB));
  CHECK(h.first.take(8 * KiB) == nullptr);
  CHECK(h.first.idle_segments().size() == 2);
}

TEST_CASE("the block freed last is not live, and comes back for the same size") {
  three_blocks h;
  free_now(h.low);
  h.first.stash(h.middle);
  CHECK(h.first.find_live(h.middle.address) == nullptr);
  CHECK(h.first.take(4 * KiB) == &h.middle);
}

TEST_CASE("a withheld block is neither handed out nor merged until it is reinstated") {
  three_blocks h;
  h.first.withhold(h.middle);
  free_now(h.low);
  free_now(h.high);
  CHECK(h.first.live_bytes() == 0);
  CHECK(h.first.take(8 * KiB) == nullptr);
  CHECK(!h.parent.idle());
  h.first.reinstate(h.middle);
  CHECK(h.first.take(12 * KiB) != nullptr);
}

TEST_CASE("blocks keep their spacing, and the padding does not count as live") {
  heaps h;
  const block& one = h.grow(h.first, 4 * KiB, granule);
  CHECK(h.first.take(granule)->address == one.address + 512);
  CHECK(h.first.live_bytes() == 2 * granule);
  CHECK(h.first.find_live_around(*one.parent, one.address + granule - 1) == &one);
  CHECK(h.first.find_live_around(*one.parent, one.address + granule) == nullptr);
}

TEST_CASE("the gap before an aligned block stays usable") {
  heaps h;
  const block& aligned = h.grow(h.first, 8 * KiB, 4 * KiB, segment_kind::small, 4 * KiB);
  CHECK(aligned.address % (4 * KiB) == 0);
  CHECK(h.first.take(3 * KiB)->address == aligned.parent->base);
}

TEST_CASE("small blocks stay out of large segments, and all blocks out of whole ones") {
  heaps h;
  free_now(h.grow(h.first, 16 * mebibyte, 2 * mebibyte, segment_kind::large));
  block& only = h.grow(h.first, 4 * KiB, 4 * KiB, segment_kind::whole);
  h.first.withhold(only);
  h.first.reinstate(only);
  CHECK(only.parent->idle());
  CHECK(h.first.take(4 * KiB) == nullptr);
  CHECK(h.first.take(9 * mebibyte) == nullptr);  // Nor is a large one split.
  CHECK(h.first.take(16 * mebibyte) != nullptr);
}

TEST_CASE("a stamp belongs to its block, and a merge takes the newer one") {
  // The second start makes the records' half of the stamp wrap around between the two frees.
  three_blocks h{GENERATE(std::uint64_t{1}, std::uint64_t{UINT32_MAX})};
  const bool low_first = GENERATE(true, false);
  block& older = low_first ? h.low : h.high;
  block& newer = low_first ? h.high : h.low;
  const std::uint64_t start = h.first.current_stamp();
  h.first.stamp(h.middle);
  h.first.stamp(older);
  free_now(older);
  h.first.advance_stamp();
  h.first.stamp(newer);
  free_now(newer);
  CHECK(h.first.stamp_of(older) == start);
  CHECK(h.first.stamp_of(newer) == start + 1);

  free_now(h.middle);
  CHECK(h.first.stamp_of(h.parent.first()) == start + 1);
  const block& piece = *h.first.take(4 * KiB);
  CHECK(h.first.stamp_of(piece) == start + 1);
  CHECK(h.first.stamp_of(*piece.upper) == start + 1);
}

TEST_CASE("idle segments count as kept, and by half the gaps of those touched under the current stamp") {
  three_blocks h;
  h.first.advance_stamp();
  free_now(h.low);
  CHECK(h.first.kept_bytes() == 2 * KiB);
  CHECK(h.first.touched_bytes() == h.parent.size);
  h.first.advance_stamp();
  CHECK(h.first.kept_bytes() + h.first.touched_bytes() == 0);
  CHECK(h.first.kept_with(h.high) == 4 * KiB);
  free_now(h.high);
  CHECK(h.first.kept_with(h.middle) == 12 * KiB);
  free_now(h.middle);
  h.first.advance_stamp();
  CHECK(h.first.kept_bytes() == 12 * KiB);
}

TEST_CASE("a block that goes through the stash alone still touches its segment") {
  three_blocks h;
  h.first.advance_stamp();
  h.first.stash(h.middle);
  CHECK(h.first.take(4 * KiB) == &h.middle);
  CHECK(h.first.touched_bytes() == h.parent.size);
}

TEST_CASE("an adopted segment brings its live, free and withheld blocks, without their stamps") {
  three_blocks h;
  h.first.stamp_every_block();
  free_now(h.low);
  h.first.withhold(h.middle);
  h.second.adopt(h.parent);
  CHECK(h.first.segments().empty());
  CHECK(h.first.take(granule) == nullptr);
  CHECK(h.first.find_live(h.high.address) == nullptr);
  CHECK(h.second.find_live(h.high.address) == &h.high);
  CHECK(h.second.live_bytes() == 4 * KiB);
  h.second.reinstate(h.middle);
  CHECK(h.second.stamp_of(*h.second.take(8 * KiB)) == 0);
}

TEST_CASE("validate names the rule that a damaged heap breaks") {
  three_blocks h;
  free_now(h.low);
  CHECK_NOTHROW(h.first.validate());
  const auto broken = [&](auto& field, auto value, const char* rule) {
    const auto before = std::exchange(field, value);
    CHECK_THROWS_WITH(h.first.validate(), Catch::Matchers::ContainsSubstring(rule));
    field = before;
  };
  broken(h.middle.size, 8 * KiB, "neither overlap nor leave a gap");
  broken(h.high.lower, &h.low, "form a ring");
  broken(h.middle.state, block::status::free, "free neighbours are merged");
  broken(h.high.state, block::status::withheld, "counts its used blocks");
  broken(h.low.bin, std::uint16_t{1}, "is in its bin");
  broken(h.parent.used, std::size_t{1}, "counts its used blocks");
  broken(h.parent.touched, std::uint64_t{0}, "totals");
  broken(h.high.padded, true, "totals");
}

TEST_CASE("an assertion stops a block that still has a hold from being reinstated") {
  three_blocks h;
  h.first.withhold(h.middle);
  h.middle.hold_count = 1;
  const pid_t child = ::fork();
  if (child == 0) {
    std::signal(SIGABRT, SIG_DFL);
    h.first.reinstate(h.middle);
    ::_exit(0);
  }
  int status = 0;
  REQUIRE(::waitpid(child, &status, 0) == child);
  CHECK((WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT));
}
