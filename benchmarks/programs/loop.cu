// A first CUDA program in a loop: allocate, copy in, add two vectors, copy out, free.
#include <numeric>

#include "kit.cuh"

namespace cupool::programs::loop {

/// Device or pinned memory, on the default stream.
class buffer {
 public:
  enum class place { device, host };

  buffer(provider& memory, calls style, place where, unsigned words)
      : memory_{memory}, style_{style}, where_{where}, bytes_{words * sizeof(unsigned)} {
    if (style == calls::runtime_style) {
      block_ = where == place::host ? memory.malloc_host(bytes_) : memory.malloc(bytes_);
    } else {
      block_ = where == place::host ? memory.allocate_pinned(bytes_) : memory.allocate(nullptr, bytes_);
    }
  }
  buffer(const buffer&) = delete;
  buffer& operator=(const buffer&) = delete;
  ~buffer() {
    if (style_ == calls::runtime_style) {
      where_ == place::host ? memory_.free_host(block_, bytes_) : memory_.free(block_, bytes_);
    } else {
      where_ == place::host ? memory_.deallocate_pinned(nullptr, block_, bytes_)
                            : memory_.deallocate(nullptr, block_, bytes_);
    }
  }

  [[nodiscard]] unsigned* data() const noexcept { return static_cast<unsigned*>(block_); }
  void copy_to(const buffer& to) const { check(cudaMemcpy(to.block_, block_, bytes_, cudaMemcpyDefault)); }

 private:
  provider& memory_;
  calls style_;
  place where_;
  std::size_t bytes_;
  void* block_ = nullptr;
};

void add_vectors(provider& memory, calls style, unsigned words, unsigned first) {
  const buffer input{memory, style, buffer::place::host, words},
      output{memory, style, buffer::place::host, words};
  const buffer a{memory, style, buffer::place::device, words}, b{memory, style, buffer::place::device, words},
      c{memory, style, buffer::place::device, words};
  std::iota(input.data(), input.data() + words, first);
  input.copy_to(a);
  input.copy_to(b);
  launch(nullptr, words,
         [a = a.data(), b = b.data(), c = c.data()] __device__(unsigned i) { c[i] = a[i] + b[i]; });
  c.copy_to(output);
  unsigned differences = 0;
  for (unsigned i = 0; i < words; ++i) differences |= output.data()[i] ^ 2 * (first + i);
  require_result(differences == 0);
}

}  // namespace cupool::programs::loop

cupool::programs::job cupool::programs::malloc_loop(calls style, unsigned passes) {
  return [=](const worker& self) {
    std::mt19937 random{self.seed};
    for (unsigned pass = 0; pass < passes; ++pass)
      loop::add_vectors(self.memory, style, draw_size(random, 1 << 10, 1 << 19), pass);
  };
}
