// Peers that fail, as real processes on the simulated driver.
#include <catch2/generators/catch_generators.hpp>

#include "processes.hpp"
#include "simulated_sharing.hpp"

using namespace cupool;
using namespace cupool::test;

TEST_CASE_METHOD(simulated_channel, "a fault on the sender's GPU is reported in place of a hang") {
  hold_up(out);
  send();
  const ipc::buffer buffer = receive();
  fail("cuStreamIsCapturing", CUDA_ERROR_ILLEGAL_ADDRESS);
  CHECK(eventually([&] { return failure_of([&] { buffer.check(); }) == ipc::errc::peer_lost; }));
  finish(out);
}

TEST_CASE("a killed exporter lets the importer's stream go, although its forked child lives on") {
  if (child_runs([](peer& parent) {
        simulated_channel machine;
        machine.sender = std::move(parent.channel);
        machine.send();
        machine.settle();
        machine.hold_up(machine.out);
        machine.send();
        machine.send();
        // The grandchild ends when the test closes its socket.
        if (::fork() == 0)
          ::_exit(ipc::detail::wait_for(parent.side.get(), POLLIN, ipc::detail::deadline{4 * patience}));
        parent.tell();
        parent.hear();
      })) {
    return;
  }
  simulated_channel machine;
  child exporter;
  exporter.hear();
  const ipc::buffer complete = exporter.channel.receive(machine.in);
  const ipc::buffer unfinished = exporter.channel.receive(machine.in);
  CHECK(machine.stream_is_stuck());
  exporter.kill();
  CHECK(eventually([&] { return !machine.stream_is_stuck(); }));
  CHECK_NOTHROW(complete.check());
  CHECK(failure_of([&] { unfinished.check(); }) == ipc::errc::peer_lost);
  CHECK(failure_of([&] { exporter.channel.receive(machine.in); }) == ipc::errc::peer_lost);
}

TEST_CASE("what an exporter had finished can be received after it has gone") {
  if (child_runs([](peer& parent) {
        simulated_channel machine;
        machine.sender = std::move(parent.channel);
        machine.send();
        machine.send();
        machine.settle();
        std::exit(0);
      })) {
    return;
  }
  simulated_channel machine;
  child exporter;
  exporter.finish();
  for (int i = 0; i < 2; ++i) {
    CHECK_NOTHROW(exporter.channel.receive(machine.in).check());
    machine.settle();
    std::this_thread::sleep_for(4 * ipc::detail::tick);
  }
  CHECK(failure_of([&] { exporter.channel.receive(machine.in); }) == ipc::errc::peer_closed);
  CHECK(links_end());
}

TEST_CASE("a buffer that is destroyed during a capture stays lent until the importer exits") {
  if (child_runs([](peer& parent) {
        simulated_channel machine;
        ipc::buffer buffer = parent.channel.receive(machine.in);
        machine.begin_capture(machine.in);
        buffer.release();
        const bool capture_survived = machine.end_capture(machine.in) != nullptr;
        machine.settle();
        parent.tell(capture_survived);
        parent.hear();
        std::exit(0);
      })) {
    return;
  }
  simulated_channel machine;
  child importer;
  machine.sender = std::move(importer.channel);
  machine.send();
  machine.settle();
  CHECK(importer.hear<bool>());
  CHECK(machine.sender.outstanding() == 1);
  importer.tell();
  importer.finish();
  CHECK(machine.all_come_back());
}

TEST_CASE("an importer that is killed, or exits with a buffer, gives it back") {
  if (child_runs([](peer& parent) {
        simulated_channel machine;
        const ipc::buffer buffer = parent.channel.receive(machine.in);
        parent.tell();
        parent.hear();
        std::exit(0);
      })) {
    return;
  }
  simulated_channel machine;
  child importer;
  machine.sender = std::move(importer.channel);
  machine.send();
  machine.settle();
  importer.hear();
  CHECK(machine.sender.outstanding() == 1);
  if (GENERATE(true, false)) {
    importer.kill();
  } else {
    importer.tell();
    importer.finish();
  }
  CHECK(failure_of([&] { machine.sender.wait_released(patience); }) == ipc::errc::peer_lost);
  CHECK(
      eventually([&] { return machine.resource.pool().trim_to(0), bytes_in(machine.resource.pool()) == 0; }));
  machine.sender.close();
}
