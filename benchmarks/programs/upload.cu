// A data loader. Each batch has its own pinned and device buffers, and several are under way.
#include <algorithm>
#include <array>

#include "handles.hpp"
#include "kit.cuh"

namespace cupool::programs::upload {

constexpr unsigned batches_under_way = 16;
/// Enough work on each word that the GPU falls behind the CPU on large batches.
constexpr unsigned rounds = 2000;

/// Counts the words that are not `expected`, which they would be if a buffer were reused too early.
void consume(cudaStream_t stream, const unsigned* batch, unsigned words, unsigned expected, unsigned* wrong) {
  launch(stream, words, [=] __device__(unsigned i) {
    unsigned digest = batch[i];
    for (unsigned round = 0; round < rounds; ++round) digest = digest * digest + round;
    const unsigned word = static_cast<const volatile unsigned*>(batch)[i];
    if (word != expected) atomicAdd(wrong, 1);
    if (digest == expected) atomicAdd(wrong + 1, 1);  // Keeps the compiler from dropping the work.
  });
}

}  // namespace cupool::programs::upload

cupool::programs::job cupool::programs::upload_pipeline(unsigned most_bytes, unsigned batches) {
  return [=](const worker& self) {
    std::mt19937 random{self.seed};
    const owned_event uploaded;
    const std::array<owned_event, upload::batches_under_way> consumed;
    const array<unsigned> wrong{self, 2};
    wrong.set_bytes(0);
    for (unsigned number = 0; number < batches; ++number) {
      check(cudaEventSynchronize(consumed[number % consumed.size()]));
      const unsigned words = draw_size(random, most_bytes / 16, most_bytes) / sizeof(unsigned);
      const std::size_t bytes = words * sizeof(unsigned);
      auto* const staged = static_cast<unsigned*>(self.memory.allocate_pinned(bytes));
      std::fill_n(staged, words, number);

      auto* const batch = static_cast<unsigned*>(self.memory.allocate(self.second_stream, bytes));
      check(cudaMemcpyAsync(batch, staged, bytes, cudaMemcpyHostToDevice, self.second_stream));
      check(cudaEventRecord(uploaded, self.second_stream));
      self.memory.deallocate_pinned(self.second_stream, staged, bytes);

      check(cudaStreamWaitEvent(self.stream, uploaded));
      upload::consume(self.stream, batch, words, number, wrong.data());
      self.memory.deallocate(self.stream, batch, bytes);
      check(cudaEventRecord(consumed[number % consumed.size()], self.stream));
    }
    require_result(read(self, wrong.data()) == 0);
  };
}
