#include "replay/threaded_recording.hpp"
#include "support/require_gpu.hpp"

TEST_CASE("every event of many threads is recorded, in an order that can be replayed") {
  cupool::test::require_gpu();
  std::vector<cudaStream_t> streams(8);
  for (cudaStream_t& stream : streams)
    REQUIRE_CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  cupool::test::check_threaded_recording(streams);
  for (cudaStream_t stream : streams) REQUIRE_CUDA(cudaStreamDestroy(stream));
}
