// Order, lifetime and devices, on the simulated driver.
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <deque>
#include <random>
#include <src/ipc/grants.hpp>

#include "simulated_sharing.hpp"

using namespace cupool;
using namespace cupool::test;
using Catch::Matchers::ContainsSubstring;

namespace {

struct two_gpus : simulated_channel {
  two_gpus() : simulated_channel{{std::vector<simulator::gpu_description>(2)}} {}
};

}  // namespace

TEST_CASE_METHOD(simulated_channel,
                 "the receiving stream follows the sending stream, and neither host waits") {
  hold_up(out);
  send(KiB, 7);
  const ipc::buffer buffer = receive();
  expect(in, buffer.data(), buffer.size(), 7);
  CHECK(is_busy(out));
  CHECK(is_busy(in));
  finish(in);
}

TEST_CASE_METHOD(simulated_channel, "a freed block is reused after the importer's work, and not before") {
  void* const lent = send(KiB, 7);
  ipc::buffer buffer = receive();
  hold_up(in);
  expect(in, buffer.data(), KiB, 7);
  buffer.release();
  settle();
  CHECK(sender.outstanding() == 1);
  void* other = resource.allocate(out, KiB);
  CHECK(other != lent);
  write(out, other, KiB, 8);
  resource.deallocate(out, other, KiB);

  finish(in);
  CHECK(sender.outstanding() == 0);
  CHECK(resource.pool().statistics().live_bytes == 0);
  resource.pool().trim_to(0);
  CHECK(bytes_in(resource.pool()) == 0);
}

TEST_CASE_METHOD(simulated_channel, "a block received twice is imported once and freed once") {
  const auto check = [&](auto from) {
    imports = frees = 0;
    auto second_channel = ipc::channel_pair();
    void* p = from.allocate(out, KiB);
    sender.send(from, p, KiB, out);
    second_channel.first.send(from, p, KiB, out);
    from.deallocate(out, p, KiB);
    ipc::buffer first = receive();
    ipc::buffer second = second_channel.second.receive(in);
    first.release();
    REQUIRE(all_come_back());
    from.pool().trim_to(0);
    CHECK(frees == 0);
    second.release();
    settle();
    CHECK(eventually([&] { return from.pool().trim_to(0), bytes_in(from.pool()) == 0; }));
    CHECK(imports == 1);
    CHECK(frees == 1);
  };
  const bool cache = GENERATE(true, false);
  check(device_memory_resource{device_memory_pool{0, shareable(cache)}});
  check(pinned_memory_resource{pinned_memory_pool{shareable(cache)}});
}

TEST_CASE_METHOD(simulated_channel, "a stream of buffers costs one export and one import a segment") {
  for (int i = 0; i < 500; ++i) {
    send(MiB, i);
    expect(in, receive().data(), MiB, i);
    settle();
  }
  CHECK(exports <= 2);
  CHECK(imports == exports);
  CHECK(bytes_in(resource.pool()) <= 8 * MiB);
}

TEST_CASE_METHOD(simulated_channel, "an idle segment is unmapped by itself, and a dropped pool then ends") {
  const bool cache = GENERATE(true, false);
  const std::size_t pools = count().pools;
  send_from(device_memory_resource{device_memory_pool{0, shareable(cache)}}, MiB);
  ipc::buffer buffer = receive();
  CHECK(count().pools == pools + 2);
  buffer.release();
  CHECK(eventually([&] { return settle(), count().pools == pools; }));
}

TEST_CASE_METHOD(simulated_channel, "an exhausted pool takes back idle mappings, but no held buffer") {
  const device_memory_resource capped{device_memory_pool{0, shareable(true, 64 * MiB)}};
  send_from(capped, 40 * MiB);
  ipc::buffer buffer = receive();
  CHECK_THROWS_AS(capped.allocate(out, 60 * MiB), out_of_memory);
  buffer.release();
  settle();
  CHECK(eventually([&] {
    try {
      return capped.deallocate(out, capped.allocate(out, 60 * MiB), 60 * MiB), true;
    } catch (const out_of_memory&) {
      return false;
    }
  }));
}

// A trim or an exhausted pool stops waiting once the table is empty, whatever the link's thread does next.
TEST_CASE_METHOD(simulated_channel,
                 "a segment can go back to the driver as soon as its grant leaves the table") {
  using namespace ipc::detail;
  const pool_access pool{resource.pool()};
  auto ends = make_socket_pair();
  const lifeline line{std::move(ends.first)};
  grant_table table;
  void* p = resource.allocate(out, KiB);
  grant& opened = table.open(pool, lent_block{pool, p, KiB});
  resource.deallocate(out, p, KiB);
  resource.pool().trim_to(0);
  REQUIRE(bytes_in(resource.pool()) != 0);

  grant_table::ended ended;
  SECTION("the receiver never heard of it") { table.recall(line, grant_table::urgency::now, ended); }
  SECTION("the receiver has unmapped it") {
    opened.announced = true;
    table.recall(line, grant_table::urgency::now, ended);
    table.confirm_unmapped(opened.id, ended);
  }
  SECTION("the receiver is gone") { table.end_all(ended); }
  resource.pool().trim_to(0);
  CHECK(bytes_in(resource.pool()) == 0);
}

TEST_CASE_METHOD(simulated_channel, "closing a channel returns the unreceived buffers, and no held one") {
  send(KiB, 1);
  send(40 * MiB, 2);
  ipc::buffer held = receive();
  receiver.close();
  CHECK(eventually([&] { return settle(), sender.outstanding() == 1; }));
  CHECK(failure_of([&] { sender.wait_released(0ms, 1); }) == ipc::errc::peer_closed);
  sender.close();
  resource.pool().trim_to(0);
  CHECK(mapped_segments() == 1);
  void* p = resource.allocate(out, KiB);
  write(out, p, KiB, 3);
  resource.deallocate(out, p, KiB);
  expect(in, held.data(), KiB, 1);
}

TEST_CASE_METHOD(simulated_channel, "a peer that never receives returns everything by closing") {
  send();
  CHECK(failure_of([&] { sender.wait_released(5ms); }) == ipc::errc::timed_out);
  receiver.close();
  CHECK(all_come_back());
  void* p = resource.allocate(out, KiB);
  CHECK(failure_of([&] { sender.send(resource, p, KiB, out); }) == ipc::errc::peer_closed);
  resource.deallocate(out, p, KiB);
}

TEST_CASE_METHOD(simulated_channel, "buffers that were sent before a close still arrive") {
  send(KiB, 5);
  sender.close();
  expect(in, receive().data(), KiB, 5);
  settle();
  CHECK(links_end());
  CHECK(failure_of([&] { receive(); }) == ipc::errc::peer_closed);
}

TEST_CASE_METHOD(simulated_channel, "a send that times out lends nothing, and the channel goes on") {
  void* p = resource.allocate(out, KiB);
  std::size_t sent = 0;
  const auto failure = failure_of([&] {
    for (;; ++sent) sender.send(resource, p, KiB, out, ipc::as_metadata(sent), 1ms);
  });
  CHECK(failure == ipc::errc::timed_out);
  settle();
  CHECK(sender.outstanding() == sent);
  for (std::size_t i = 0; i < sent; ++i) REQUIRE(receive().metadata_as<std::size_t>() == i);
  CHECK(failure_of([&] { receive(); }) == ipc::errc::timed_out);
  sender.send(resource, p, KiB, out, "last");
  CHECK(receive().metadata() == "last");
  resource.deallocate(out, p, KiB);
}

TEST_CASE_METHOD(simulated_channel, "a channel holds its stated number of buffers, and then waits") {
  std::vector<ipc::buffer> held;
  while (held.size() < ipc::max_outstanding) {
    sender.send(resource, nullptr, 0, out, {}, 0ms);
    settle();
    held.push_back(receive());
  }
  CHECK(held.back().data() == nullptr);
  CHECK(failure_of([&] { sender.send(resource, nullptr, 0, out, {}, 1ms); }) == ipc::errc::timed_out);
  held.pop_back();
  settle();
  CHECK_NOTHROW(sender.send(resource, nullptr, 0, out, {}, 0ms));
}

TEST_CASE_METHOD(simulated_channel, "the descriptor is readable exactly when a buffer waits") {
  const auto readable = [&] {
    return ipc::detail::wait_for(receiver.fd(), POLLIN, ipc::detail::deadline{0ms});
  };
  CHECK_FALSE(readable());
  send();
  CHECK(readable());
  receive();
  REQUIRE(all_come_back());
  resource.pool().trim_to(0);
  CHECK_FALSE(readable());
}

TEST_CASE_METHOD(simulated_channel, "a failed import returns its block, and the next buffer works") {
  failing_imports = 1;
  send(KiB, 1);
  send(KiB, 2);
  CHECK_THROWS_AS(receive(), cuda_error);
  expect(in, receive().data(), KiB, 2);
  CHECK(all_come_back());
}

TEST_CASE_METHOD(simulated_channel, "no descriptor is inheritable, not even the driver's own duplicate") {
  const int inheritable = count_descriptors().inheritable;
  send();
  const ipc::buffer buffer = receive();
  CHECK(count_descriptors().inheritable == inheritable);
}

TEST_CASE_METHOD(simulated_channel, "a sender's mistakes are refused with their reasons") {
  const auto refusal = [&](const auto& from, std::size_t offset, std::size_t bytes,
                           std::size_t metadata = 0) {
    char* p = static_cast<char*>(from.allocate(out, bytes));
    std::string reason;
    try {
      sender.send(from, p + offset, bytes, out, std::string(metadata, 'm'));
    } catch (const std::invalid_argument& failure) {
      reason = failure.what();
    }
    from.deallocate(out, p, bytes);
    return reason;
  };
  CHECK_THAT(refusal(device_memory_resource{}, 0, KiB), ContainsSubstring("allocation_handle_type"));
  CHECK_THAT(refusal(managed_memory_resource{}, 0, KiB), ContainsSubstring("managed"));
  CHECK_THAT(refusal(device_memory_resource{resource.pool().get()}, 0, KiB),
             ContainsSubstring("someone else"));
  CHECK_THAT(refusal(resource, 1, KiB), ContainsSubstring("live block"));
  CHECK_THAT(refusal(resource, 0, KiB, ipc::max_metadata_size + 1), ContainsSubstring("metadata"));
  CHECK_THAT(refusal(resource, 0, ipc::max_block_size + 1), ContainsSubstring("crash"));
  CHECK(sender.outstanding() == 0);
  CHECK(refusal(resource, 0, ipc::max_block_size, ipc::max_metadata_size).empty());
  const ipc::buffer largest = receive();
  CHECK(largest.metadata().size() == ipc::max_metadata_size);
  CHECK(failure_of([&] { return largest.metadata_as<int>(); }) == ipc::errc::malformed_message);
  CHECK_THROWS_AS(ipc::channel{}.receive(in), std::invalid_argument);
}

TEST_CASE_METHOD(simulated_channel, "sharing breaks no capture") {
  CUstream capturing = create_stream();
  void* p = resource.allocate(out, KiB);
  begin_capture(capturing);
  CHECK_THROWS_AS(sender.send(resource, p, KiB, capturing), std::invalid_argument);
  sender.send(resource, p, KiB, out);
  CHECK_THROWS_AS(receiver.receive(capturing), std::invalid_argument);
  receive();
  CHECK(all_come_back());
  CUgraph graph = end_capture(capturing);
  REQUIRE(graph != nullptr);
  destroy_graph(graph);
  resource.deallocate(out, p, KiB);
}

TEST_CASE_METHOD(simulated_channel, "a buffer can be moved off a stream that is then destroyed") {
  send();
  ipc::buffer buffer = receive();
  CUstream next = create_stream();
  wait(next, in);
  buffer.set_stream(next);
  destroy_stream(in);
  hold_up(next);
  buffer = {};
  settle();
  CHECK(sender.outstanding() == 1);
  finish(next);
  CHECK(sender.outstanding() == 0);
}

TEST_CASE_METHOD(two_gpus, "a GPU is found by UUID whatever its number, and a hidden one is named") {
  send();
  send();
  visible = {2, 3};
  CHECK_THROWS_WITH(receive(), ContainsSubstring("GPU-00000000-0000-0000-0000-000000000001"));
  visible = {2, 1};
  CHECK(receive().device() == 1);
  CHECK(all_come_back());
}

TEST_CASE_METHOD(two_gpus, "the receiving stream's GPU gets access, and others on request") {
  send();
  const ipc::buffer buffer = receive();
  CHECK_FALSE(import_is_accessible_from(1));
  buffer.enable_access_from(1);
  CHECK(import_is_accessible_from(1));
  CHECK_THROWS_AS(buffer.enable_access_from(2), std::invalid_argument);

  send_from(pinned_memory_resource{pinned_memory_pool{shareable()}}, KiB);
  set_device(1);
  CUstream on_second = create_stream();
  set_device(0);
  const ipc::buffer pinned = receiver.receive(on_second);
  CHECK(import_is_accessible_from(1));
  CHECK_FALSE(import_is_accessible_from(0));
  CHECK(device() == 0);
}

TEST_CASE_METHOD(simulated_channel, "handles share a block without a channel") {
  void* p = resource.allocate(out, KiB);
  const ipc::exported_block block = ipc::export_block(resource, static_cast<char*>(p) + 256, 512);
  resource.deallocate(out, p, KiB);
  resource.pool().trim_to(0);
  const ipc::pool_handle handle = ipc::export_pool(resource);
  const ipc::imported_block imported = ipc::imported_pool{handle}.import_block(block.handle());
  CHECK(imported.data() == static_cast<char*>(p) + 256);
  CHECK(imported.size() == 512);

  const ipc::imported_pool other{ipc::export_pool(device_memory_pool{0, shareable()})};
  CHECK_THROWS_AS(other.import_block(block.handle()), std::invalid_argument);
  CHECK(failure_of([&] { other.import_block({}); }) == ipc::errc::malformed_message);
  CHECK(failure_of([&] { ipc::imported_pool{ipc::pool_handle{handle.description()}}; }) ==
        ipc::errc::missing_descriptor);

  CHECK_THROWS_WITH(ipc::export_pool(resource, cudaMemHandleTypeFabric), ContainsSubstring("fabric"));
  auto record =
      ipc::detail::read_record<ipc::detail::pool_record>(ipc::detail::bytes_of(handle.description()));
  record.handle = ipc::detail::handle_kind::fabric;
  record.id = {9};
  const ipc::pool_handle fabric{ipc::detail::read_record<ipc::pool_description>(bytes_of(record))};
  CHECK(failure_of([&] { ipc::imported_pool{fabric}; }) == ipc::errc::unsupported);
}

TEST_CASE_METHOD(simulated_channel, "threads send, receive, release and trim at once") {
  const device_memory_resource uncached{device_memory_pool{0, shareable(false)}};
  constexpr unsigned each = 300;
  std::atomic<int> running{4};
  std::vector<std::thread> threads;
  for (unsigned seed = 0; seed < 2; ++seed) {
    threads.emplace_back([&, seed, stream = create_stream()] {
      std::mt19937 random{seed};
      for (unsigned i = 0; i < each; ++i) {
        device_memory_resource from = random() % 4 == 0 ? uncached : resource;
        const std::size_t bytes = 256U << random() % 15;
        const auto value = static_cast<std::uint32_t>(random());
        void* p = from.allocate(stream, bytes);
        write(stream, p, bytes, value);
        sender.send(from, p, bytes, stream, ipc::as_metadata(value), patience);
        from.deallocate(stream, p, bytes);
        if (i % 64 == 0) from.pool().trim_to(0);
      }
      --running;
    });
    threads.emplace_back([&, stream = create_stream()] {
      std::deque<ipc::buffer> held;
      for (unsigned i = 0; i < each; ++i) {
        held.push_back(receiver.receive(stream, patience));
        if (held.size() < 8) continue;
        expect(stream, held.front().data(), held.front().size(), held.front().metadata_as<std::uint32_t>());
        held.pop_front();
      }
      --running;
    });
  }
  for (; running != 0; std::this_thread::sleep_for(100us)) settle();
  for (std::thread& thread : threads) thread.join();
  CHECK(all_come_back());
}
