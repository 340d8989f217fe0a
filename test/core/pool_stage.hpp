// The allocator's half of a stage for the memory patterns: cupool on either backing, or the plain driver pool
// that it is held to.
#pragma once

#include <core/subject.hpp>
#include <patterns/patterns.hpp>
#include <src/driver/native_pool.hpp>

namespace cupool::test {

enum class allocator { cupool, pages, driver };

inline std::size_t reach_of(std::size_t mebibytes) { return mebibytes + mebibytes / 10 + 128; }

struct footprint {
  std::size_t peak_mebibytes;
  std::size_t refusals;
  std::size_t taken_mebibytes;  ///< The most that was ever allocated from the driver's pool.

  /// The promise about memory.
  [[nodiscard]] bool is_within_reach_of(const footprint& driver) const {
    return peak_mebibytes <= reach_of(driver.peak_mebibytes) && (refusals == 0 || driver.refusals != 0);
  }
};

class pool_stage : public patterns::stage {
 public:
  pool_stage(allocator which, kind memory, std::size_t limit)
      : which_{which},
        pool_{{memory, which != allocator::driver,
               which == allocator::pages ? backing::pages : backing::driver_pool},
              capped_at(limit)} {
    // The driver's default.
    if (which == allocator::driver)
      pool_.pool().set_attribute(attributes::reuse_allow_internal_dependencies, true);
  }

  void* allocate(CUstream on, std::size_t bytes) override try {
    if (which_ != allocator::driver) return pool_.allocate(on, bytes);
    return reinterpret_cast<void*>(detail::allocate_from_pool(pool_.pool().get(), bytes, on));
  } catch (const out_of_memory&) {
    return nullptr;
  }

  void deallocate(CUstream on, void* pointer, std::size_t /*bytes*/) override {
    if (which_ != allocator::driver) return pool_.free(on, pointer);
    detail::free_to_pool(reinterpret_cast<CUdeviceptr>(pointer), on);
  }

  footprint run(const patterns::pattern& pattern) {
    patterns::program program{*this};
    pattern.run(program);
    return {pool_.statistics().peak_reserved_bytes / MiB, program.refusals,
            pool_.pool().attribute(attributes::used_mem_high) / MiB};
  }

  [[nodiscard]] const subject& pool() const { return pool_; }

 private:
  allocator which_;
  subject pool_;
};

}  // namespace cupool::test
