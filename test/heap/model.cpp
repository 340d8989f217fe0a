// The heap's structures under random use, each against a plain model.
#include <catch2/generators/catch_generators.hpp>
#include <map>
#include <random>
#include <set>
#include <vector>

#include "fixture.hpp"

using namespace cupool::test;

namespace {

class random_use : heaps {
 public:
  using heaps::heaps;

  void step() {
    heap& chosen = below(2) == 0 ? first : second;
    const std::size_t choice = below(100);
    if (choice < 45 && live_.size() < 300) {
      allocate(chosen);
    } else if (choice < 88 && !live_.empty()) {
      free_any();
    } else if (choice < 94 && !withheld_.empty()) {
      block& item = take_any(withheld_);
      item.parent->owner->settle();
      item.parent->owner->reinstate(item);
    } else if (choice < 99) {
      chosen.advance_stamp();
    } else if (!chosen.segments().empty()) {
      move(chosen.segments().front(), &chosen == &first ? second : first);
    }
  }

  void check() {
    first.validate();
    second.validate();
    std::size_t live_bytes = 0;
    for (block* item : live_) {
      heap& owner = *item->parent->owner;
      owner.settle();
      REQUIRE(owner.find_live_around(*item->parent, item->address + below(item->live_size())) == item);
      live_bytes += item->live_size();
    }
    REQUIRE(first.live_bytes() + second.live_bytes() == live_bytes);
  }

 private:
  struct granule_state {
    bool in_use = false;
    std::uint64_t stamp = 0;
  };

  std::size_t below(std::size_t limit) { return random_() % limit; }

  block& take_any(std::vector<block*>& from) {
    std::swap(from[below(from.size())], from.back());
    block& item = *from.back();
    from.pop_back();
    return item;
  }

  template <class Visit>
  void for_each_granule(std::uintptr_t address, std::size_t size, Visit visit) {
    for (std::size_t at = 0; at < size; at += granule) visit(model_[address + at]);
  }

  void allocate(heap& from) {
    const std::size_t size = granule * (1 + below(16));
    const std::size_t alignment = below(8) == 0 ? granule << below(6) : granule;
    block* item = from.take(size, alignment);
    if (item == nullptr) item = &grow(from, 128 * KiB, size, segment_kind::small, alignment);
    REQUIRE((item->address % std::max(alignment, block_spacing) == 0 && item->live_size() == size));
    for_each_granule(item->address, size, [&](granule_state& state) {
      if (std::exchange(state.in_use, true)) FAIL("memory was handed out twice");
      if (from.stamp_of(*item) < state.stamp) FAIL("a stamp got older");
    });
    live_.push_back(item);
  }

  void free_any() {
    block& item = take_any(live_);
    heap& owner = *item.parent->owner;
    const bool stamped = below(4) != 0;
    owner.settle();
    if (stamped) owner.stamp(item);
    for_each_granule(item.address, item.live_size(), [&](granule_state& state) {
      state = {false, stamped ? owner.current_stamp() : state.stamp};
    });
    if (below(10) != 0) return owner.stash(item);
    owner.withhold(item);
    withheld_.push_back(&item);
  }

  void move(segment& moved, heap& to) {
    first.settle();
    second.settle();
    to.adopt(moved);
    for_each_granule(moved.base, moved.size, [](granule_state& state) { state.stamp = 0; });
  }

  std::mt19937 random_;
  std::vector<block*> live_, withheld_;
  std::map<std::uintptr_t, granule_state> model_;
};

}  // namespace

TEST_CASE("under random use, a heap hands out no byte twice and makes no stamp older") {
  random_use use{GENERATE(std::uint64_t{1}, std::uint64_t{UINT32_MAX} - 100)};
  for (int step = 1; step <= 20'000; ++step) {
    use.step();
    if (step % 200 == 0) use.check();
  }
}

TEST_CASE("the index of block starts finds the nearest one below, across all its levels") {
  constexpr std::size_t positions = 64 * 64 * 64 + 1;
  start_index index{positions};
  std::set<std::size_t> model;
  std::mt19937 random;
  for (int step = 0; step < 20'000; ++step) {
    if (model.size() < (step % 4000 < 2000 ? 500U : 2U)) {
      index.insert(
          *model.insert(step % 100 == 0 ? positions - 1 : random() % (positions >> random() % 18)).first);
    } else {
      index.erase(
          model.extract(std::next(model.begin(), static_cast<long>(random() % model.size()))).value());
    }
    const std::size_t asked = random() % (positions >> random() % 18);
    const auto above = model.upper_bound(asked);
    REQUIRE(index.at_or_below(asked) == (above != model.begin() ? *std::prev(above) : start_index::none));
  }
}
