// Renders frames on the GPU and hands them to another process without a copy. Start both, in either order:
//
//   ipc_exporter frames.sock &
//   ipc_importer frames.sock
#include "frame.hpp"

#include <cupool/cupool.hpp>

#include <iostream>

__global__ void render(float* pixels, frame_shape shape) {
  const int index = static_cast<int>(blockIdx.x * blockDim.x + threadIdx.x);
  pixels[index] = pixel(shape, index);
}

int main(int argc, char** argv) try {
  cupool::memory_pool_properties properties;
  properties.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
  cupool::device_memory_pool pool{0, properties};
  const cupool::device_memory_resource resource{pool};
  cudaStream_t stream = nullptr;
  check(cudaStreamCreate(&stream));

  cupool::ipc::listener listener{argc > 1 ? argv[1] : "frames.sock"};
  cupool::ipc::channel channel = listener.accept(std::chrono::minutes{1});

  constexpr int frames = 500;
  for (int number = 0; number < frames; ++number) {
    channel.wait_released(cupool::ipc::forever, 16);  // stay at most 16 frames ahead

    const frame_shape shape{number, 1024, 256};
    const std::size_t bytes = sizeof(float) * shape.width * shape.height;
    void* pixels = resource.allocate(stream, bytes);
    render<<<shape.height, shape.width, 0, stream>>>(static_cast<float*>(pixels), shape);
    channel.send(resource, pixels, bytes, stream, cupool::ipc::as_metadata(shape));
    resource.deallocate(stream, pixels, bytes);  // reused only once the importer is done with it
  }
  channel.wait_released();

  std::cout << "exporter: sent " << frames << " frames of 1 MiB from a pool of "
            << (pool.statistics().peak_reserved_bytes >> 20) << " MiB\n";
} catch (const std::exception& failure) {
  std::cerr << failure.what() << '\n';
  return 1;
}
