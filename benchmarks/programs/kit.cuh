// What the programs are written with: arrays, kernels over an index, and two of CUB's algorithms.
#pragma once

#include <cmath>
#include <cstring>
#include <cub/device/device_reduce.cuh>
#include <cub/device/device_scan.cuh>
#include <utility>

#include "program.hpp"

namespace cupool::programs {

/// Uninitialised device memory from the worker's allocator, on its stream.
template <class T>
class array {
 public:
  array(const worker& owner, std::size_t size)
      : owner_{&owner}, size_{size}, data_{static_cast<T*>(owner.memory.allocate(owner.stream, bytes()))} {}
  array(array&& other) noexcept
      : owner_{other.owner_}, size_{other.size_}, data_{std::exchange(other.data_, nullptr)} {}
  array& operator=(array&& other) noexcept {
    std::swap(size_, other.size_);
    std::swap(data_, other.data_);
    return *this;
  }
  ~array() {
    if (data_ != nullptr) owner_->memory.deallocate(owner_->stream, data_, bytes());
  }

  [[nodiscard]] T* data() const noexcept { return data_; }
  [[nodiscard]] unsigned size() const noexcept { return static_cast<unsigned>(size_); }
  void set_bytes(int value) const { check(cudaMemsetAsync(data_, value, bytes(), owner_->stream)); }

 private:
  [[nodiscard]] std::size_t bytes() const noexcept { return std::max<std::size_t>(size_, 1) * sizeof(T); }

  const worker* owner_;
  std::size_t size_;
  T* data_;
};

/// A program's input on the GPU, which no contender is charged for.
template <class T>
std::shared_ptr<T> resident(const std::vector<T>& values) {
  T* data = nullptr;
  check(cudaMalloc(&data, values.size() * sizeof(T)));
  std::shared_ptr<T> owned{data, cudaFree};
  check(cudaMemcpy(data, values.data(), values.size() * sizeof(T), cudaMemcpyHostToDevice));
  check(cudaDeviceSynchronize());  // The copy can still be under way, and the workers' streams do not wait
                                   // for it.
  return owned;
}

template <class Body>
__global__ void each_index(unsigned count, Body body) {
  const unsigned index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < count) body(index);
}

template <class Body>
void launch(cudaStream_t stream, unsigned count, Body body) {
  constexpr unsigned block = 256;
  each_index<<<count / block + 1, block, 0, stream>>>(count, body);
}

/// Waits for the worker's stream.
template <class T>
T read(const worker& self, const T* value) {
  check(cudaMemcpyAsync(self.mailbox, value, sizeof(T), cudaMemcpyDeviceToHost, self.stream));
  check(cudaStreamSynchronize(self.stream));
  T result;
  std::memcpy(&result, self.mailbox, sizeof(T));
  return result;
}

/// Calls a CUB algorithm for the size of its scratch space, and then with that space.
template <class Algorithm>
void with_scratch(const worker& self, Algorithm algorithm) {
  std::size_t bytes = 0;
  check(algorithm(nullptr, bytes));
  const array<char> scratch{self, bytes};
  check(algorithm(scratch.data(), bytes));
}

template <class T>
array<T> sum(const worker& self, const array<T>& terms) {
  array<T> total{self, 1};
  with_scratch(self, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceReduce::Sum(scratch, bytes, terms.data(), total.data(), terms.size(), self.stream);
  });
  return total;
}

/// For each count, where its items end in their common array; and the size of that.
inline std::pair<array<unsigned>, unsigned> ends_of(const worker& self, const array<unsigned>& counts) {
  array<unsigned> ends{self, counts.size()};
  if (counts.size() == 0) return {std::move(ends), 0};
  with_scratch(self, [&](void* scratch, std::size_t& bytes) {
    return cub::DeviceScan::InclusiveSum(scratch, bytes, counts.data(), ends.data(), counts.size(),
                                         self.stream);
  });
  const unsigned total = read(self, ends.data() + counts.size() - 1);
  return {std::move(ends), total};
}

__host__ __device__ inline unsigned scramble(unsigned value) {
  value *= 0x9e3779b1U;
  return (value ^ value >> 15) * 0x85ebca6bU >> 4;
}

}  // namespace cupool::programs
