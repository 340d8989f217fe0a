// Checks the frames of exporter.cu in place, until it closes the channel.
#include "frame.hpp"

#include <cupool/cupool.hpp>

#include <iostream>

__device__ int wrong_pixels;

__global__ void inspect(const float* pixels, frame_shape shape) {
  const int index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  if (pixels[index] != pixel(shape, index)) atomicAdd(&wrong_pixels, 1);
}

int main(int argc, char** argv) try {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));
  cupool::ipc::channel channel = cupool::ipc::connect(argc > 1 ? argv[1] : "frames.sock");

  int frames = 0;
  try {
    for (;; ++frames) {
      const cupool::ipc::buffer frame = channel.receive(stream);
      const auto shape = frame.metadata_as<frame_shape>();
      if (frame.size() != sizeof(float) * shape.width * shape.height) throw std::runtime_error{"wrong shape"};
      inspect<<<shape.height, shape.width, 0, stream>>>(static_cast<const float*>(frame.data()), shape);
    }  // each frame is released behind its kernel
  } catch (const cupool::ipc::error& end) {
    if (end.code() != cupool::ipc::errc::peer_closed) throw;
  }

  int wrong = 0;
  check(cudaMemcpyFromSymbol(&wrong, wrong_pixels, sizeof wrong));
  std::cout << "importer: checked " << frames << " frames, " << wrong << " wrong pixels\n";
  return frames > 0 && wrong == 0 ? 0 : 1;
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
