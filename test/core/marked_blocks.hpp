// Blocks that each have a value of their own, for the tests that move memory behind live addresses.
#pragma once

#include <core/steps.hpp>

namespace cupool::test {

/// Frees them at its end.
class marked_blocks {
 public:
  marked_blocks(rig& gpu, const subject& pool, CUstream stream) : gpu_{gpu}, pool_{pool}, stream_{stream} {}
  marked_blocks(const marked_blocks&) = delete;
  marked_blocks& operator=(const marked_blocks&) = delete;
  ~marked_blocks() { clear(); }

  /// Its two halves have different values.
  void* add(std::size_t bytes) {
    all_.push_back({static_cast<char*>(pool_.allocate(stream_, bytes)), bytes, next_value_});
    next_value_ += 2;
    fill(all_.back());
    return all_.back().pointer;
  }

  void fill() {
    for (const marked& one : all_) fill(one);
  }

  void check() {
    for (const marked& one : all_) {
      gpu_.expect(stream_, one.pointer, one.bytes / 2, one.value);
      gpu_.expect(stream_, one.pointer + one.bytes / 2, one.bytes / 2, one.value + 1);
    }
    CHECK(gpu_.faults() == nothing);
  }

  void free_last() {
    pool_.free(stream_, all_.back().pointer);
    all_.pop_back();
  }

  void clear() {
    while (!all_.empty()) free_last();
  }

 private:
  struct marked {
    char* pointer;
    std::size_t bytes;
    std::uint8_t value;
  };

  void fill(const marked& one) {
    gpu_.write(stream_, one.pointer, one.bytes / 2, one.value);
    gpu_.write(stream_, one.pointer + one.bytes / 2, one.bytes / 2, one.value + 1);
  }

  rig& gpu_;
  const subject& pool_;
  CUstream stream_;
  std::vector<marked> all_;
  std::uint8_t next_value_ = 1;
};

inline memory_pool_properties overflowing(std::size_t limit, std::size_t overflow) {
  memory_pool_properties properties = capped_at(limit);
  properties.overflow_size = overflow;
  return properties;
}

}  // namespace cupool::test
