// Channels from pools on pages. lifetime.cpp and dead_peers.cpp have what does not depend on the backing.
#include <linux/capability.h>
#include <sys/syscall.h>

#include <catch2/generators/catch_generators.hpp>
#include <catch2/generators/catch_generators_range.hpp>
#include <random>
#include <src/ipc/wire.hpp>

#include "simulated_sharing.hpp"

using namespace cupool;
using namespace cupool::test;
using ipc::errc;

namespace {

struct paged_channel : simulated_channel {
  using simulated_channel::simulated_channel;

  std::uint64_t imported_pages() { return calls("cuMemImportFromShareableHandle"); }

  void* send_and_keep(std::size_t bytes, std::uint32_t value) {
    void* const block = paged.allocate(out, bytes);
    write(out, block, bytes, value);
    sender.send(paged, block, bytes, out);
    expect(in, receive().data(), bytes, value);
    return block;
  }

  device_memory_resource paged{device_memory_pool{0, shareable_pages()}};
};

/// While this lives, the thread is an ordinary user's, with few descriptors.
class few_descriptors {
 public:
  /// The descriptors that other tests have under way count against it too.
  static constexpr std::size_t limit = 768;

  few_descriptors() {
    REQUIRE(
        (::syscall(SYS_capget, &header_, rights_.data()) == 0 && ::getrlimit(RLIMIT_NOFILE, &before_) == 0));
    auto fewer = rights_;
    fewer[0].effective &= ~(1U << CAP_SYS_ADMIN | 1U << CAP_SYS_RESOURCE);
    REQUIRE(::syscall(SYS_capset, &header_, fewer.data()) == 0);
    lower_to(limit);
  }
  few_descriptors(const few_descriptors&) = delete;

  static void lower_to(rlim_t count) {
    rlimit few{};
    ::getrlimit(RLIMIT_NOFILE, &few);
    few.rlim_cur = count;
    REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
  }

  ~few_descriptors() {
    ::syscall(SYS_capset, &header_, rights_.data());
    ::setrlimit(RLIMIT_NOFILE, &before_);
  }

 private:
  __user_cap_header_struct header_{_LINUX_CAPABILITY_VERSION_3, 0};
  std::array<__user_cap_data_struct, 2> rights_{};
  rlimit before_{};
};

}  // namespace

TEST_CASE_METHOD(paged_channel,
                 "a block on pages arrives behind its work, and returns behind the receiver's") {
  const std::size_t size = GENERATE(KiB, 5 * MiB, 300 * MiB, 6 * GiB);
  keep_busy(out, 100'000);
  void* const sent = send_from(paged, size, 7);
  {
    const ipc::buffer buffer = receive();
    CHECK((buffer.size() == size && buffer.device() == 0 && !buffer.is_host_accessible()));
    CHECK(buffer.data() != sent);
    hold_up(in);
    expect(in, buffer.data(), size, 7);
  }
  finish(out);
  void* const other = paged.allocate(out, size);
  write(out, other, size, 8);
  paged.deallocate(out, other, size);
  paged.pool().trim_to(0);
  CHECK(sender.outstanding() == 1);
  finish(in);
  CHECK(all_come_back());
  paged.pool().trim_to(0);
  CHECK(count().page_bytes == 0);
}

TEST_CASE_METHOD(paged_channel, "buffers stay right while the sender's pages move, go and come") {
  std::mt19937 random{GENERATE(range(0U, 6U))};
  std::vector<std::pair<ipc::buffer, std::uint32_t>> held(6);
  for (std::uint32_t step = 1; step <= 200; ++step) {
    auto& [buffer, value] = held[random() % held.size()];
    if (buffer.size() != 0) expect(in, buffer.data(), buffer.size(), value);
    send_from(random() % 8 != 0 ? paged : resource, 1 + random() % (std::size_t{1} << (10 + random() % 18)),
              value = step);
    buffer = receive();
    expect(in, buffer.data(), buffer.size(), value);
    if (random() % 2 == 0) finish(in);
    if (random() % 32 == 0) finish(in), paged.pool().trim_to(0);
  }
}

TEST_CASE_METHOD(paged_channel,
                 "a block at the old address of pages that have moved arrives with its own pages") {
  std::array<void*, 4> blocks{};
  for (void*& block : blocks) block = paged.allocate(out, 256 * MiB);
  sender.send(paged, blocks[0], 256 * MiB, out);
  receive();
  finish(out), finish(in);
  REQUIRE(all_come_back());
  for (const int gap : {0, 2}) paged.deallocate(out, blocks[gap], 256 * MiB);
  void* const moved = paged.allocate(out, 512 * MiB);
  write(out, moved, 512 * MiB, 1);
  finish(out);
  paged.pool().trim_to(0);
  const std::array again{send_and_keep(256 * MiB, 2), send_and_keep(256 * MiB, 2)};
  REQUIRE(std::count(again.begin(), again.end(), blocks[0]) == 1);
  for (void* block : {again[0], again[1], blocks[1], blocks[3]}) paged.deallocate(out, block, 256 * MiB);
  paged.deallocate(out, moved, 512 * MiB);
}

TEST_CASE_METHOD(paged_channel, "pages stay mapped for later buffers, until their pool ends") {
  const auto pass = [&] {
    send_from(paged, 100 * MiB);
    receive();
    finish(in);
    REQUIRE(all_come_back());
  };
  pass();
  const std::uint64_t first = imported_pages();
  std::this_thread::sleep_for(4 * ipc::detail::tick);
  pass();
  CHECK(imported_pages() == first);
  paged = resource;
  CHECK(eventually([&] { return settle(), end_pools(), count().page_bytes == 0; }));
}

TEST_CASE_METHOD(paged_channel, "a buffer on pages outlives its channel and its pool's last handle") {
  send_from(paged, 64 * MiB, 1);
  send_from(paged, 64 * MiB, 2);
  const ipc::buffer kept = receive();
  paged = resource;
  sender.close();
  receiver.close();
  finish(out);
  std::this_thread::sleep_for(4 * ipc::detail::tick);
  expect(in, kept.data(), kept.size(), 1);
}

TEST_CASE_METHOD(paged_channel,
                 "a buffer whose pages cannot be mapped goes back, and the next one tries again") {
  const std::string symbol = GENERATE("cuMemImportFromShareableHandle", "cuMemMap", "cuMemSetAccess");
  void* const block = paged.allocate(out, 8 * MiB);
  write(out, block, 8 * MiB, 3);
  for (int copy = 0; copy < 2; ++copy) sender.send(paged, block, 8 * MiB, out, {}, 0ms);
  const bool is_import = symbol == "cuMemImportFromShareableHandle";
  fail(symbol, CUDA_ERROR_UNKNOWN, is_import ? static_cast<int>(count().pages) + 1 : 1);
  CHECK_THROWS_AS(receive(), cuda_error);
  expect(in, receive().data(), 8 * MiB, 3);
  paged.deallocate(out, block, 8 * MiB);
  finish(in);
  CHECK(all_come_back());
}

TEST_CASE_METHOD(paged_channel, "pages that were released before their message was read are not mapped") {
  send(KiB);
  receive();
  const int descriptors = count_descriptors().open;
  void* const block = paged.allocate(out, 2 * GiB);
  fail("cuMemExportToShareableHandle", CUDA_ERROR_UNKNOWN, 1, /*spared=*/ipc::detail::most_pages_in_message);
  CHECK_THROWS_AS(sender.send(paged, block, 2 * GiB, out, {}, 0ms), cuda_error);
  paged.deallocate(out, block, 2 * GiB);
  finish(out), finish(in);
  paged.pool().trim_to(0);
  send(KiB, 4);
  expect(in, receive().data(), KiB, 4);
  CHECK(count().page_bytes == 0);
  CHECK(count_descriptors().open <= descriptors + 1);  // That of the segment's pool.
}

TEST_CASE("another pool on a full card gets the pages that a receiver had mapped") {
  simulator::machine_description description;
  description.gpus[0].memory = 512 * MiB;
  paged_channel machine{description};
  machine.send_from(machine.paged, 384 * MiB);
  machine.receive();
  machine.finish(machine.in);
  REQUIRE(machine.all_come_back());
  void* block = nullptr;
  CHECK_NOTHROW(block = machine.resource.allocate(machine.out, 384 * MiB));
  machine.resource.deallocate(machine.out, block, 384 * MiB);
}

TEST_CASE_METHOD(paged_channel, "what exceeds the threshold of a pool on pages can be sent too") {
  memory_pool_properties properties = shareable_pages();
  properties.release_threshold = 16 * MiB;
  const device_memory_resource bounded{device_memory_pool{0, properties}};
  for (const std::size_t size : {4 * MiB, 64 * MiB}) {
    send_from(bounded, size, 5);
    expect(in, receive().data(), size, 5);
  }
  CHECK((imported_pages() != 0 && imports == 1));
}

TEST_CASE("another GPU reaches a buffer on pages once it is let in") {
  simulator::machine_description description;
  description.gpus.resize(2);
  paged_channel machine{description};
  machine.send_from(machine.paged, 64 * MiB);
  const ipc::buffer buffer = machine.receive();
  const char* const last = static_cast<const char*>(buffer.data()) + buffer.size() - 1;
  CHECK_FALSE(machine.can_reach(1, last));
  buffer.enable_access_from(1);
  CHECK(machine.can_write(1, last));
  CHECK_THROWS_AS(buffer.enable_access_from(2), std::invalid_argument);
}

TEST_CASE_METHOD(paged_channel,
                 "a pool on pages has no handles, and is shareable only where that is asked for") {
  CHECK_THROWS_AS(ipc::export_pool(paged), std::invalid_argument);
  memory_pool_properties properties = shareable_pages();
  properties.allocation_handle_type = cudaMemHandleTypeFabric;
  CHECK_THROWS_AS((device_memory_pool{0, properties}), std::invalid_argument);
  properties.allocation_handle_type = cudaMemHandleTypeNone;
  const device_memory_resource unshared{device_memory_pool{0, properties}};
  CHECK_THROWS_AS(sender.send(unshared, nullptr, 0, out), std::invalid_argument);
}

TEST_CASE_METHOD(paged_channel,
                 "a slow receiver leaves its user descriptors to send, and receives although none is left") {
  using namespace ipc::detail;
  const few_descriptors unprivileged;
  send_from(paged, KiB, 6);
  void* const huge = paged.allocate(out, 32 * GiB);
  CHECK(failure_of([&] { sender.send(paged, huge, 32 * GiB, out, {}, 200ms); }) == errc::timed_out);
  paged.deallocate(out, huge, 32 * GiB);

  const auto [ours, theirs] = make_socket_pair();
  attachments some;
  while (some.count < 16) some.add(STDERR_FILENO);
  CHECK(try_send(ours.get(), "x", {}, some) == transfer::done);
  few_descriptors::lower_to(few_descriptors::limit / 4);
  const ipc::buffer buffer = receive();
  expect(in, buffer.data(), KiB, 6);
  std::this_thread::sleep_for(2 * tick);
  CHECK_NOTHROW(buffer.check());
}

TEST_CASE_METHOD(paged_channel,
                 "a pool cannot sleep while a receiver has a buffer, and takes its pages back afterwards") {
  const memory_pool_base& pool = paged.pool();
  void* const block = paged.allocate(out, 8 * MiB);
  write(out, block, 8 * MiB, 5);
  sender.send(paged, block, 8 * MiB, out);
  CHECK_THROWS_AS(pool.sleep(), std::invalid_argument);
  expect(in, receive().data(), 8 * MiB, 5);
  REQUIRE(all_come_back());

  pool.sleep();
  CHECK(eventually([&] { return count().page_bytes == 0; }));
  CHECK_THROWS_AS(sender.send(paged, block, 8 * MiB, out), std::invalid_argument);
  pool.wake();
  write(out, block, 8 * MiB, 6);
  sender.send(paged, block, 8 * MiB, out);
  expect(in, receive().data(), 8 * MiB, 6);
  paged.deallocate(out, block, 8 * MiB);
}

TEST_CASE_METHOD(paged_channel,
                 "an overflowed block can be sent, and stays on the host while a receiver has it") {
  memory_pool_properties properties = shareable_pages();
  properties.max_pool_size = properties.overflow_size = 16 * MiB;
  const device_memory_pool pool{0, properties};
  const device_memory_resource from{pool};
  void* const block = from.allocate(out, 24 * MiB);
  sender.send(from, block, 24 * MiB, out);
  pool.set_max_pool_size(32 * MiB);
  {
    const ipc::buffer received = receive();
    pool.wake();
    CHECK(pool.statistics().host_bytes == 8 * MiB);
    write(in, received.data(), 24 * MiB, 5);
  }
  REQUIRE(all_come_back());
  pool.wake();
  CHECK(pool.statistics().host_bytes == 0);
  expect(out, block, 24 * MiB, 5);
  from.deallocate(out, block, 24 * MiB);
}
