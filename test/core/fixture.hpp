// What the Catch2 files of the core share.
#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <catch2/matchers/catch_matchers_exception.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <core/rig.hpp>
#include <core/subject.hpp>
#include <src/base/surroundings.hpp>
#include <vector>

namespace cupool::test {

/// Comparing with this, unlike `empty()`, prints what there was.
inline const std::string nothing;

struct skip_without_machine {
  skip_without_machine() {
    if (!rig::available()) SKIP("no GPU");
  }
};

/// A rig that skips the test case if there is none, and fails it on any fault.
struct checked_rig : skip_without_machine, rig {
  checked_rig() = default;
  checked_rig(const checked_rig&) = delete;
  checked_rig& operator=(const checked_rig&) = delete;
  ~checked_rig() {
    if (std::uncaught_exceptions() != 0) return;
    CHECK(faults() == nothing);
    finish_ending_pools();
  }
};

/// Collects what reaches the invalid-free handler.
struct recorded_invalid_frees {
  static inline std::vector<void*> pointers;
  static inline std::string last_reason;
  invalid_free_handler previous = set_invalid_free_handler([](const invalid_free& e) {
    pointers.push_back(e.pointer);
    last_reason = e.reason;
  });

  ~recorded_invalid_frees() {
    set_invalid_free_handler(previous);
    pointers.clear();
  }
};

inline variant if_supported(variant which) {
  if (which.memory == kind::managed && which.backing != backing::plain &&
      !managed_memory_pool::is_supported())
    SKIP("no managed pools");
  return which;
}

inline subject cached_pool_on(backing which, const memory_pool_properties& properties = {}) {
  subject made{{kind::device, true, which}, properties};
  if (!made.caches()) SKIP("the cache is switched off");
  return made;
}

/// Runs the rest of the test case on the driver's pool and on pages.
inline subject cached_device_pool(const memory_pool_properties& properties = {}) {
  return cached_pool_on(GENERATE(backing::driver_pool, backing::pages), properties);
}

inline variant every_variant() {
  constexpr backing usual = backing::driver_pool;
  std::vector<variant> all{{kind::device, true, usual}, {kind::device, false, usual}, on_pages,
                           {kind::pinned, true},        {kind::pinned, false},        {kind::managed, true},
                           {kind::managed, false}};
  // The tool switches the cache off, and any call on plain allocations can then wait for the device.
  if (!detail::under_compute_sanitizer())
    all.insert(all.begin(), {on_plain, {kind::pinned, true, backing::plain}});
  return if_supported(GENERATE_COPY(from_range(all)));
}

}  // namespace cupool::test

/// Runs the rest of the test case for each kind of pool, with the cache on and off, on pages and on plain
/// allocations, as `which`.
#define FOR_EVERY_POOL()                 \
  const variant which = every_variant(); \
  INFO(which.name())

#define CHECK_THROWS_SAYING(expression, type, text) \
  CHECK_THROWS_MATCHES(expression, type,            \
                       Catch::Matchers::MessageMatches(Catch::Matchers::ContainsSubstring(text)))
