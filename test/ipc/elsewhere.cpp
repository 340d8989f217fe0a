// Sharing from green contexts, and with other nodes, on the simulated driver.
#include <catch2/generators/catch_generators.hpp>
#include <fstream>

#include "simulated_sharing.hpp"

using namespace cupool;
using namespace cupool::test;

TEST_CASE_METHOD(simulated_channel,
                 "a buffer of a destroyed green context goes back behind that context's work") {
  send(KiB, 7);
  CUcontext green = create_green_context();
  set_context(green);
  CUstream stream = GENERATE(true, false) ? create_stream() : CU_STREAM_LEGACY;
  if (stream != CU_STREAM_LEGACY) set_device(0);
  ipc::buffer buffer = receiver.receive(stream, 0ms);
  hold_up(stream);
  expect(stream, buffer.data(), KiB, 7);
  set_device(0);
  destroy_context(green);
  buffer.release();
  settle();
  CHECK(sender.outstanding() == 1);
  synchronize_all();
  CHECK(all_come_back());
}

TEST_CASE_METHOD(simulated_channel, "the end of a sender's green context is no fault of the sender's") {
  CUcontext green = create_green_context();
  set_context(green);
  out = create_stream();
  set_device(0);
  hold_up(out);
  send(KiB, 7);
  destroy_stream(out);
  destroy_context(green);
  const ipc::buffer buffer = receive();
  const std::uint64_t events = calls("cuEventCreate");
  std::this_thread::sleep_for(4 * ipc::detail::tick);
  CHECK(calls("cuEventCreate") == events);  // That would block behind a backlog.
  CHECK_NOTHROW(buffer.check());
  expect(in, buffer.data(), KiB, 7);
  finish(in);
  out = create_stream();
  CHECK_NOTHROW(send());
}

TEST_CASE("a fabric handle is imported where the exporter's GPU is not visible") {
  simulator::machine_description description;
  description.gpus[0].fabric_handles = true;
  simulated_sharing machine{description};
  const temporary_folder channels;
  const std::string folder = channels / "";
  std::ofstream{channels / "channel0"}.put('\n');
  ipc::detail::the_sharing().api.imex_channels = folder.c_str();

  memory_pool_properties properties;
  properties.allocation_handle_type = cudaMemHandleTypeFabric;
  const device_memory_resource resource{device_memory_pool{properties}};
  void* const p = resource.allocate_sync(KiB);
  const ipc::pool_handle handle = ipc::export_pool(resource);
  const ipc::exported_block lent = ipc::export_block(resource, p, KiB);
  resource.deallocate_sync(p, KiB);

  machine.visible = {9};
  const ipc::imported_pool pool{handle};
  CHECK(pool.device() == -1);
  CHECK(machine.import_is_accessible_from(0));
  CHECK(pool.import_block(lent.handle()).data() == p);
}
