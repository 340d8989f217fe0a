// Small programs, each with one memory bug that `planted` switches on. None calls the pool's checks.
//
//   planted_bugs                     lists them, with the kind of each bug
//   planted_bugs NAME planted|fixed  prints whether the result is right, wrong or NaN
#include <cmath>
#include <cstdio>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <cupool/cupool.hpp>
#include <map>

namespace {

template <class T>
using buffer = cupool::unique_buffer<T>;

void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorName(status)};
}

template <class Body>
__global__ void each_index(int count, Body body) {
  const int index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (index < count) body(index);
}

template <class Body>
void launch(cudaStream_t stream, int count, Body body) {
  each_index<<<count / 256 + 1, 256, 0, stream>>>(count, body);
}

/// Stands for a tenth of a second of other work.
__global__ void work_for_a_while() {
  for (const long long start = clock64(); clock64() - start < 200'000'000;) {
  }
}

}  // namespace

/// A program's result less the right one. nvcc wants the functions with device lambdas to be public.
struct programs {
  bool planted;
  cupool::device_memory_resource memory{};
  cudaStream_t main = nullptr, side = nullptr;

  template <class T>
  buffer<T> filled(int count, T value) {
    buffer<T> made{main, memory, static_cast<std::size_t>(count)};
    launch(main, count, [value, to = made.data()] __device__(int i) { to[i] = value; });
    return made;
  }

  template <class T>
  double sum(const T* values, int count, cudaStream_t stream) {
    buffer<T> total{stream, memory, 1};
    std::size_t bytes = 0;
    check(cub::DeviceReduce::Sum(nullptr, bytes, values, total.data(), count, stream));
    buffer<char> scratch{stream, memory, bytes};
    check(cub::DeviceReduce::Sum(scratch.data(), bytes, values, total.data(), count, stream));
    T result{};
    check(cudaMemcpyAsync(&result, total.data(), sizeof result, cudaMemcpyDeviceToHost, stream));
    check(cudaStreamSynchronize(stream));
    return result;
  }

  void hand_to_side() const {
    cudaEvent_t ready = nullptr;
    check(cudaEventCreateWithFlags(&ready, cudaEventDisableTiming));
    check(cudaEventRecord(ready, main));
    check(cudaStreamWaitEvent(side, ready));
    check(cudaEventDestroy(ready));
    work_for_a_while<<<1, 1, 0, side>>>();
  }

  double saxpy_with_no_bounds_check() {
    auto x = filled(1024, 1.F), y = filled(1000, 0.F);
    launch(main, planted ? 1024 : 1000, [x = x.data(), y = y.data()] __device__(int i) { y[i] = 2 * x[i]; });
    return sum(y.data(), 1000, main) - 2000;
  }

  double histogram_whose_maximum_has_no_bin() {
    auto bins = filled(100, 0);
    launch(main, 1001, [last = planted ? 100 : 99, bins = bins.data()] __device__(int value) {
      atomicAdd(&bins[min(value / 10, last)], 1);
    });
    return sum(bins.data(), 100, main) - 1001;
  }

  double stencil_that_writes_a_missing_halo() {
    const int halo = planted ? 0 : 1;
    auto grid = filled(4096 + halo, 1.);
    launch(main, 1, [cells = grid.data() + halo] __device__(int) { cells[-1] = cells[0]; });
    return sum(grid.data() + halo, 4096, main) - 4096;
  }

  double row_offsets_with_no_room_for_the_total() {
    auto lengths = filled(5001, 3), offsets = filled(planted ? 5000 : 5001, 0);
    std::size_t bytes = 0;
    check(cub::DeviceScan::ExclusiveSum(nullptr, bytes, lengths.data(), offsets.data(), 5001, main));
    buffer<char> scratch{main, memory, bytes};
    check(cub::DeviceScan::ExclusiveSum(scratch.data(), bytes, lengths.data(), offsets.data(), 5001, main));
    return sum(offsets.data() + 4999, 1, main) - 3 * 4999;
  }

  double hash_table_cleared_with_the_wrong_key_size() {
    buffer<char> table{main, memory, 30 * (planted ? sizeof(int) : sizeof(long))};
    launch(main, 30, [keys = reinterpret_cast<long*>(table.data())] __device__(int i) { keys[i] = -1; });
    return sum(reinterpret_cast<long*>(table.data()), 15, main) + 15;
  }

  double column_sums_written_with_the_row_stride() {
    auto sums = filled(2, 0.F), neighbour = filled(1 << 16, 0.F);
    launch(main, 2,
           [stride = planted ? 8192 : 1, to = sums.data()] __device__(int i) { to[i * stride] = 1; });
    return sum(sums.data(), 2, main) - 2;
  }

  double accumulator_that_is_never_zeroed() {
    buffer<float> total = planted ? buffer<float>{main, memory, 1} : filled(1, 0.F);
    launch(main, 1000, [total = total.data()] __device__(int) { atomicAdd(total, 1); });
    return sum(total.data(), 1, main) - 1000;
  }

  double reduction_over_unwritten_padding() {
    constexpr int rows = 3'000'000, padded = (rows + 1023) / 1024 * 1024;
    buffer<double> column{main, memory, padded};
    launch(main, planted ? rows : padded,
           [to = column.data()] __device__(int i) { to[i] = i < rows ? 1 : 0; });
    return sum(column.data(), padded, main) - rows;
  }

  double pointer_kept_across_a_resize() {
    auto values = filled(1000, 1.F);
    const float* const before = values.data();
    values.resize(2000);
    return sum(planted ? before : values.data(), 1000, main) - 1000;
  }

  double scratch_that_ends_before_its_kernel() {
    auto scratch = filled(1 << 14, 0);
    int* const counts = scratch.data();
    if (planted) scratch.reset();
    launch(main, 1 << 14, [counts] __device__(int i) { counts[i] = i; });
    return 0;
  }

  double one_cell_of_a_freed_grid() {
    auto grid = filled(1 << 24, 0.F);
    float* const probe = grid.data() + 100'000;
    if (planted) grid.reset();
    launch(main, 1, [probe] __device__(int) { *probe = 1; });
    return 0;
  }

  double reader_with_no_record_stream() {
    auto batch = filled(1 << 16, 1.F), copy = filled(1 << 16, 0.F);
    hand_to_side();
    launch(side, 1 << 16, [from = batch.data(), to = copy.data()] __device__(int i) { to[i] = from[i]; });
    if (!planted) batch.record_stream(side);
    batch.reset();
    return sum(copy.data(), 1 << 16, side) - (1 << 16);
  }

  double writer_with_no_record_stream() {
    auto partial = filled(1 << 16, 0.F);
    hand_to_side();
    launch(side, 1 << 16, [to = partial.data()] __device__(int i) { to[i] = 5; });
    if (!planted) partial.record_stream(side);
    partial.reset();
    auto next = filled(1 << 16, 1.F);
    check(cudaStreamSynchronize(side));
    return sum(next.data(), 1 << 16, main) - (1 << 16);
  }

  double staging_buffer_freed_during_its_download() {
    const cupool::pinned_memory_resource pinned;
    auto result = filled(1 << 12, 7);
    void* const staged = pinned.allocate_sync(4 << 12);
    work_for_a_while<<<1, 1, 0, main>>>();
    check(cudaMemcpyAsync(staged, result.data(), 4 << 12, cudaMemcpyDeviceToHost, main));
    planted ? pinned.deallocate_sync(staged, 4 << 12) : pinned.deallocate(main, staged, 4 << 12);
    return 0;
  }

  double synchronous_free_ahead_of_a_kernel() {
    auto* const flags = static_cast<int*>(memory.allocate_sync(4000));
    work_for_a_while<<<1, 1, 0, main>>>();
    launch(main, 1000, [flags] __device__(int i) { flags[i] = 1; });
    planted ? memory.deallocate_sync(flags, 4000) : memory.deallocate(main, flags, 4000);
    return 0;
  }

  double early_return_that_skips_a_free() {
    for (int query = 0; query < 10; ++query) {
      void* const table = memory.allocate(main, 1 << 20);
      if (planted && query % 3 == 0) continue;
      memory.deallocate(main, table, 1 << 20);
    }
    return 0;
  }
};

int main(int argc, char** argv) try {
#define BUG(kind, name)              \
  {                                  \
    #name, { kind, &programs::name } \
  }
  const std::map<std::string, std::pair<const char*, double (programs::*)()>> all{
      BUG("overrun", saxpy_with_no_bounds_check),
      BUG("overrun", histogram_whose_maximum_has_no_bin),
      BUG("overrun", stencil_that_writes_a_missing_halo),
      BUG("overrun", row_offsets_with_no_room_for_the_total),
      BUG("overrun", hash_table_cleared_with_the_wrong_key_size),
      BUG("overrun", column_sums_written_with_the_row_stride),
      BUG("unwritten", accumulator_that_is_never_zeroed),
      BUG("unwritten", reduction_over_unwritten_padding),
      BUG("freed", pointer_kept_across_a_resize),
      BUG("freed", scratch_that_ends_before_its_kernel),
      BUG("freed", one_cell_of_a_freed_grid),
      BUG("race", reader_with_no_record_stream),
      BUG("race", writer_with_no_record_stream),
      BUG("race", staging_buffer_freed_during_its_download),
      BUG("race", synchronous_free_ahead_of_a_kernel),
      BUG("leak", early_return_that_skips_a_free)};
  if (argc != 3 || all.count(argv[1]) == 0) {
    for (const auto& [name, bug] : all) std::printf("%s %s\n", name.c_str(), bug.first);
    return argc == 1 ? 0 : 2;
  }
  setenv("CUDA_MODULE_LOADING", "EAGER", 0);  // Loading a kernel can wait for the device, and so hide a race.
  programs run{std::string{argv[2]} == "planted"};
  for (cudaStream_t* stream : {&run.main, &run.side})
    check(cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking));
  const double error = (run.*all.at(argv[1]).second)();
  check(cudaDeviceSynchronize());
  std::printf("result: %s\n", std::isnan(error) ? "NaN" : error != 0 ? "wrong" : "right");
} catch (const std::exception& error) {
  std::printf("result: %s\n", error.what());
  return 1;
}
