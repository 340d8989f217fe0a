// Sharing from green contexts, between real processes on the GPU.
#include "gpu_fixture.hpp"
#include "support/contexts.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

/// Runs `body` with a stream of a green context and a function that holds it up behind `gate`.
/// Then destroys the stream and the context.
template <class Body>
void in_short_lived_green_context(gpu_stream& gate, Body body) {
  const made_context context = made_context::green_part();
  CUstream stream = nullptr;
  CALL_DRIVER(cuGreenCtxStreamCreate, &stream, context.green, CU_STREAM_NON_BLOCKING, 0);
  const auto hold_up = [&] {
    gate.hold_up();
    cudaEvent_t held = nullptr;
    REQUIRE_CUDA(cudaEventCreate(&held));
    REQUIRE_CUDA(cudaEventRecord(held, gate));
    REQUIRE_CUDA(cudaStreamWaitEvent(stream, held));
  };
  body(stream, hold_up);
  REQUIRE_CUDA(cudaStreamDestroy(stream));
  context.destroy();
}

}  // namespace

TEST_CASE("a buffer of a destroyed green context is released only behind that context's work") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        ipc::buffer buffer;
        in_short_lived_green_context(stream, [&](CUstream green, auto hold_up) {
          buffer = parent.channel.receive(green, patience);
          hold_up();
          fill(green, buffer.data(), buffer.size(), 2);
        });
        buffer.release();
        parent.tell();
        parent.hear();
        stream.let_go();
        REQUIRE_CUDA(cudaDeviceSynchronize());
        parent.hear();
      })) {
    return;
  }
  child importer;
  const device_memory_resource resource{device_memory_pool{0, shareable()}};
  void* const p = resource.allocate(stream, MiB);
  importer.channel.send(resource, p, MiB, stream);
  importer.hear();
  std::this_thread::sleep_for(100ms);
  CHECK(importer.channel.outstanding() == 1);
  importer.tell();
  importer.channel.wait_released(patience);
  stream.expect(p, MiB, 2);
  CHECK(stream.all_matched());
  resource.deallocate(stream, p, MiB);
  importer.tell();
  importer.finish();
}

TEST_CASE("the receiver waits for the work of a sender's destroyed green context") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        const ipc::buffer buffer = parent.channel.receive(stream, patience);
        stream.expect(buffer, 3);
        parent.hear();
        std::this_thread::sleep_for(200ms);
        CHECK(stream.busy());
        parent.tell();
        CHECK(stream.all_matched());
        CHECK_NOTHROW(buffer.check());
      })) {
    return;
  }
  child importer;
  const device_memory_resource resource{device_memory_pool{0, shareable()}};
  in_short_lived_green_context(stream, [&](CUstream green, auto hold_up) {
    hold_up();
    send_pattern(importer.channel, resource, MiB, 3, green);
  });
  importer.tell();
  importer.hear();
  stream.let_go();
  importer.channel.wait_released(patience);
  importer.finish();
}
