// Checks for the ordinary tensors that lie outside the cache: those with a tag, or in fixed segments.
//
// A private pool with a name gets none, since graphs and checkpoints use its blocks after their frees.
#pragma once

#include "private_pools.hpp"

namespace cupool::python {

/// Thread-safe. To the books, a block includes its guards, and stays active while it is in quarantine.
class checked_arenas final : private detail::block_keeper {
 public:
  detail::checker checks;

  checked_arenas(framework_pool& pool, private_pools& arenas, primary_contexts& contexts)
      : checks{*this, pool.pool().service(), pool.pool().checks()->settings()},
        pool_{pool},
        arenas_{arenas},
        contexts_{contexts} {}

  /// `take` serves a request, or throws.
  template <class Take>
  receipt allocate(request wanted, Take take) {
    const stream_scope on{contexts_, wanted.stream};
    receipt result;
    void* const pointer = checks.allocate({on.get(), wanted.bytes}, [&](std::size_t bytes, auto /*attempt*/) {
      wanted.bytes = bytes;
      return (result = take(wanted)).pointer;
    });
    result.pointer = pointer;
    return result;
  }

  /// Empty unless one of its blocks starts there.
  std::optional<receipt> free(void* pointer, const call_site& site) {
    const void* const base = checks.note_free(pointer);
    if (base == nullptr) return std::nullopt;
    std::optional<inventory::freed_block> freed = pool_.books().begin_free(address_of(base), site);
    if (!freed) return std::nullopt;
    const bool may_have_users = freed->entry.has_other_streams || pool_.captures().horizon() != 0;
    checks.free_loosely(may_have_users ? std::optional{detail::checker::no_stream_id} : std::nullopt,
                        pointer);
    freed->totals.pointer = pointer;
    return freed->totals;
  }

  /// The blocks that exist now have no checks for as long as any region sleeps.
  template <class Sleep>
  void around_sleep(Sleep sleep) {
    const std::lock_guard lock{sleeping_};
    const auto resume = [](checked_arenas* self) { self->resume_if_awake(); };
    const std::unique_ptr<checked_arenas, decltype(resume)> at_return{this, resume};
    checks.suspend();
    sleep();
  }

  void after_wake() {
    const std::lock_guard lock{sleeping_};
    resume_if_awake();
  }

 private:
  void resume_if_awake() {
    arenas_.with_regions([&](regions& all) {
      bool is_awake = true;
      all.for_each([&](const region& one) { is_awake = is_awake && !one.is_asleep(); });
      if (is_awake) checks.resume();
    });
  }

  void release(CUstream /*stream*/, void* base) noexcept override try {
    // Only an allocation that fails comes here with no free.
    pool_.books().begin_free(address_of(base));
    arenas_.free(pool_.books().pool_of(address_of(base)), address_of(base));
  } catch (const std::exception& error) {
    detail::report({base, 0, error.what()});
  }

  framework_pool& pool_;
  private_pools& arenas_;
  primary_contexts& contexts_;
  std::mutex sleeping_;  ///< It comes before the lock of the private pools.
};

}  // namespace cupool::python
