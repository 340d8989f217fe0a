// What the exporter and the importer agree on.
#pragma once

#include <cuda_runtime_api.h>

#include <stdexcept>

/// Travels with each buffer.
struct frame_shape {
  int number;
  int width;
  int height;
};

__host__ __device__ inline float pixel(const frame_shape& shape, int index) {
  return static_cast<float>((index + shape.number) % shape.width);
}

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}
