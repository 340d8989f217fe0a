// Runs the memory patterns on the GPU, through a contender.
#include <chrono>
#include <future>
#include <set>

#include "measure.hpp"

namespace cupool::bench {
namespace {

class gpu_stage final : public patterns::stage {
 public:
  explicit gpu_stage(allocator& target) : target_{target} {
    check(cudaEventCreateWithFlags(&event_, cudaEventDisableTiming));
    keep_busy(nullptr, 0);  // A kernel's first launch would wait for running work.
    check(cudaDeviceSynchronize());
  }
  gpu_stage(const gpu_stage&) = delete;
  gpu_stage& operator=(const gpu_stage&) = delete;
  ~gpu_stage() override {
    for (cudaStream_t stream : streams_) cudaStreamDestroy(stream);
    cudaEventDestroy(event_);
  }

  void* allocate(cudaStream_t on, std::size_t bytes) override { return call(on, nullptr, bytes); }
  void deallocate(cudaStream_t on, void* pointer, std::size_t bytes) override { call(on, pointer, bytes); }

  cudaStream_t new_stream() override {
    cudaStream_t made = nullptr;
    check(cudaStreamCreateWithFlags(&made, cudaStreamNonBlocking));
    return *streams_.insert(made).first;
  }

  void destroy(cudaStream_t ended) override { check(cudaStreamDestroy(streams_.extract(ended).value())); }
  void synchronize(cudaStream_t awaited) override { check(cudaStreamSynchronize(awaited)); }

  void order_after(cudaStream_t later, cudaStream_t earlier) override {
    check(cudaEventRecord(event_, earlier));
    check(cudaStreamWaitEvent(later, event_));
  }

  void work(cudaStream_t on, unsigned length) override { keep_busy(on, length * 200); }

  void on_new_thread(const std::function<void(cudaStream_t)>& body) override {
    std::async(std::launch::async, [&] {
      check(cudaSetDevice(0));
      body(cudaStreamPerThread);
    }).get();
  }

 private:
  /// Allocates if `pointer` is null, and otherwise frees it.
  void* call(cudaStream_t on, void* pointer, std::size_t bytes) {
    one_block_.streams[0] = on;
    one_block_.blocks[0] = pointer;
    const event step{bytes, 0, 0, pointer != nullptr};
    target_.run(&step, &step + 1, one_block_);
    return one_block_.blocks[0];
  }

  allocator& target_;
  session one_block_{{nullptr}, {nullptr}};
  std::set<cudaStream_t> streams_;
  cudaEvent_t event_ = nullptr;
};

}  // namespace

measurement measure_pattern(allocator& target, const patterns::pattern& pattern) {
  gpu_stage stage{target};
  patterns::program program{stage};
  const auto start = std::chrono::steady_clock::now();
  pattern.run(program);
  check(cudaDeviceSynchronize());
  const double seconds = std::chrono::duration<double>{std::chrono::steady_clock::now() - start}.count();
  return {seconds / static_cast<double>(program.pairs),
          {{"peak_mib", static_cast<double>(target.peak_reserved_bytes()) / (1 << 20)},
           {"whole_ms", seconds * 1e3}}};
}

}  // namespace cupool::bench
