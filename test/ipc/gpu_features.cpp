// What can be shared, and how, between real processes on the GPU.
#include <sys/resource.h>

#include "gpu_fixture.hpp"

#include <catch2/matchers/catch_matchers_string.hpp>

#include <cstring>
#include <deque>
#include <random>
#include <src/ipc/imports.hpp>

using namespace cupool;
using namespace cupool::test;
using Catch::Matchers::ContainsSubstring;

TEST_CASE("blocks of many sizes from several pools stream in both directions, intact") {
  gpu_stream out;
  gpu_stream in;
  const auto exchange = [&](peer& other, unsigned seed) {
    device_memory_pool cached{0, shareable()};
    device_memory_pool uncached{0, shareable(false)};
    pinned_memory_pool pinned{shareable()};
    std::mt19937_64 random{seed};
    std::deque<ipc::buffer> held;
    for (int round = 0; round < 100; ++round) {
      for (int i = 0; i < 10; ++i) {
        const std::size_t bytes = std::size_t{8} << random() % 20;
        send_pattern(other.channel, device_memory_resource{cached}, bytes, random(), out);
        send_pattern(other.channel, device_memory_resource{uncached}, bytes, random(), out);
        send_pattern(other.channel, pinned_memory_resource{pinned}, bytes / 64 * 8, random(), out);
      }
      for (int i = 0; i < 30; ++i) held.push_back(other.channel.receive(in, patience));
      for (; held.size() > 20; held.pop_front())
        in.expect(held.front(), held.front().metadata_as<std::uint64_t>());
      if (round % 25 == 0) cached.trim_to(0);
    }
    held.clear();
    CHECK(in.all_matched());
    other.channel.wait_released(patience);
  };
  if (child_runs([&](peer& parent) { exchange(parent, 1); })) return;
  child other;
  exchange(other, 2);
  other.finish();
}

TEST_CASE("the importer's CPU reads part of a pinned block, and its GPU writes back") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        const ipc::buffer buffer = parent.channel.receive(cudaStream_t{}, patience);
        REQUIRE_CUDA(cudaStreamSynchronize(nullptr));
        CHECK(buffer.is_host_accessible());
        CHECK(std::string_view{static_cast<const char*>(buffer.data())} == "greetings");
        fill(nullptr, buffer.data(), buffer.size(), 1);
        REQUIRE_CUDA(cudaStreamSynchronize(nullptr));
      })) {
    return;
  }
  child importer;
  pinned_memory_pool pool{shareable()};
  const pinned_memory_resource resource{pool};
  auto* p = static_cast<char*>(resource.allocate_sync(4 * KiB));
  std::memcpy(p + KiB, "greetings", 10);
  importer.channel.send(resource, p + KiB, KiB, cudaStreamPerThread);
  importer.channel.wait_released(patience);
  stream.expect(p + KiB, KiB, 1);
  CHECK(stream.all_matched());
  resource.deallocate_sync(p, 4 * KiB);
  importer.finish();
}

TEST_CASE("a GPU is found by its UUID under another CUDA_VISIBLE_DEVICES") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        const ipc::buffer buffer = parent.channel.receive(stream, patience);
        CHECK(buffer.device() == 0);
        stream.expect(buffer, 2);
        CHECK(stream.all_matched());
      })) {
    return;
  }
  int count = 0;
  cudaDeviceProp properties{};
  REQUIRE_CUDA(cudaGetDeviceCount(&count));
  REQUIRE_CUDA(cudaGetDeviceProperties(&properties, count - 1));
  ipc::detail::uuid id;
  std::memcpy(id.data(), properties.uuid.bytes, id.size());
  child importer{"CUDA_VISIBLE_DEVICES=" + ipc::detail::gpu_name(id)};

  device_memory_pool pool{count - 1, shareable()};
  REQUIRE_CUDA(cudaSetDevice(count - 1));
  send_pattern(importer.channel, device_memory_resource{pool}, KiB, 2, cudaStreamPerThread);
  REQUIRE_CUDA(cudaSetDevice(0));
  importer.finish();
}

TEST_CASE("an importer writes from a second GPU after granting it access") {
  gpu_stream stream;
  int reachable = 0;
  if (cudaDeviceCanAccessPeer(&reachable, 1, 0) != cudaSuccess || reachable == 0) {
    cudaGetLastError();
    SKIP("needs a second GPU that can reach the first");
  }
  if (child_runs([&](peer& parent) {
        const ipc::buffer buffer = parent.channel.receive(stream, patience);
        buffer.enable_access_from(1);
        REQUIRE_CUDA(cudaStreamSynchronize(stream));
        REQUIRE_CUDA(cudaSetDevice(1));
        fill(nullptr, buffer.data(), buffer.size(), 3);
        REQUIRE_CUDA(cudaDeviceSynchronize());
      })) {
    return;
  }
  child importer;
  device_memory_pool pool{0, shareable()};
  const device_memory_resource resource{pool};
  void* p = resource.allocate(stream, MiB);
  importer.channel.send(resource, p, MiB, stream);
  importer.channel.wait_released(patience);
  stream.expect(p, MiB, 3);
  CHECK(stream.all_matched());
  resource.deallocate(stream, p, MiB);
  importer.finish();
}

TEST_CASE("both ends of a channel may be in one process") {
  gpu_stream out;
  gpu_stream in;
  auto ends = ipc::channel_pair();
  for_each_pool([&](const auto& resource) {
    send_pattern(ends.first, resource, MiB, 4, out);
    in.expect(ends.second.receive(in, patience), 4);
    CHECK(in.all_matched());
    ends.first.wait_released(patience);
  });
}

TEST_CASE("the largest shareable block arrives intact, and a larger one is refused at the sender") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        const ipc::buffer buffer = parent.channel.receive(stream, patience);
        CHECK(buffer.size() == ipc::max_block_size);
        stream.expect(buffer, 5);
        CHECK(stream.all_matched());
      })) {
    return;
  }
  std::size_t available = 0;
  std::size_t total = 0;
  REQUIRE_CUDA(cudaMemGetInfo(&available, &total));
  if (available < 12 * GiB) SKIP("needs 12 GiB of free GPU memory");

  child importer;
  device_memory_pool pool{0, shareable()};
  const device_memory_resource resource{pool};
  void* p = resource.allocate(stream, 6 * GiB);
  CHECK_THROWS_WITH(importer.channel.send(resource, p, 6 * GiB, stream), ContainsSubstring("crash"));
  CHECK_THROWS_AS(importer.channel.send(resource, p, KiB, stream), std::invalid_argument);
  CHECK_THROWS_AS(ipc::export_block(resource, p, 6 * GiB), std::invalid_argument);
  resource.deallocate(stream, p, 6 * GiB);
  // The freed 6 GiB must not serve this one from a segment that is too large to share.
  send_pattern(importer.channel, resource, ipc::max_block_size, 5, stream);
  importer.finish();
}

TEST_CASE(
    "blocks on pages arrive intact at any size, while those pages move and go, and with few descriptors") {
  gpu_stream stream;
  constexpr std::uint64_t buffers = 120;
  const auto size_of = [](std::uint64_t seed) {
    return seed == buffers ? 6 * GiB : (seed * 37 % 101 + 1) << (12 + seed % 9);
  };
  if (child_runs([&](peer& parent) {
        const rlimit few{192, 192};
        REQUIRE(::setrlimit(RLIMIT_NOFILE, &few) == 0);
        std::array<ipc::buffer, 5> held;
        for (std::uint64_t seed = 1; seed <= buffers; ++seed) {
          ipc::buffer& buffer = held[seed * 7 % 11 % held.size()];
          if (buffer.size() != 0) stream.expect(buffer, buffer.metadata_as<std::uint64_t>());
          buffer = parent.channel.receive(stream, patience);
          CHECK(buffer.size() == size_of(seed));
          stream.expect(buffer, seed);
        }
        CHECK(stream.all_matched());
        held = {};
        parent.hear();
      })) {
    return;
  }
  const auto free_bytes = [] {
    std::size_t available = 0, total = 0;
    REQUIRE_CUDA(cudaMemGetInfo(&available, &total));
    return available;
  };
  if (free_bytes() < 12 * GiB) SKIP("needs 12 GiB of free GPU memory");

  child importer;
  const device_memory_resource resource{device_memory_pool{0, shareable_pages()}};
  for (std::uint64_t seed = 1; seed <= buffers; ++seed) {
    send_pattern(importer.channel, resource, size_of(seed), seed, stream);
    importer.channel.wait_released(patience, 6);
    if (seed % 25 == 0) resource.pool().trim_to(0);
  }
  importer.channel.wait_released(patience);
  resource.pool().trim_to(0);
  CHECK(resource.pool().statistics().reserved_bytes == 0);
  importer.tell();
  importer.finish();
}

TEST_CASE("pool and block handles work over the user's own transport, and are checked against the mapping") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        for (int round = 0; round < variants_with_handles; ++round) {
          int fd = -1;
          const auto description = parent.hear<ipc::pool_description>(&fd);
          const auto handle = parent.hear<ipc::block_handle>();
          const int inheritable = count_descriptors().inheritable;
          {
            const ipc::imported_pool pool{ipc::pool_handle{description, fd}};
            auto record = ipc::detail::read_record<ipc::detail::block_record>(ipc::detail::bytes_of(handle));
            record.size = record.segment_size = GiB;
            const auto overstated = ipc::detail::read_record<ipc::block_handle>(bytes_of(record));
            CHECK(failure_of([&] { pool.import_block(overstated); }) == ipc::errc::out_of_bounds);

            std::optional<ipc::imported_block> first = pool.import_block(handle);
            const ipc::imported_block second = pool.import_block(handle);
            CHECK(first->data() == second.data());
            CHECK(count_descriptors().inheritable == inheritable);
            first.reset();
            stream.expect(second.data(), second.size(), 6);
            CHECK(stream.all_matched());
          }
          parent.tell();
        }
      })) {
    return;
  }
  child importer;
  for_each_pool_with_handles([&](const auto& resource) {
    void* neighbour = resource.allocate(stream, KiB);
    void* p = resource.allocate(stream, KiB);
    fill(stream, p, KiB, 6);
    const ipc::exported_block block = ipc::export_block(resource, p, KiB);
    const ipc::pool_handle pool = ipc::export_pool(resource);
    CHECK((::fcntl(pool.fd(), F_GETFD) & FD_CLOEXEC) != 0);
    resource.deallocate(stream, p, KiB);
    p = resource.allocate(stream, KiB);
    fill(stream, p, KiB, 999);
    REQUIRE_CUDA(cudaStreamSynchronize(stream));
    importer.tell(pool.description(), pool.fd());
    importer.tell(block.handle());
    importer.hear();
    resource.deallocate(stream, p, KiB);
    resource.deallocate(stream, neighbour, KiB);
  });
  importer.finish();
}

TEST_CASE("a fabric pool is shared without a descriptor, or refused with the reason") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        const ipc::imported_pool pool{ipc::pool_handle{parent.hear<ipc::pool_description>()}};
        const ipc::imported_block block = pool.import_block(parent.hear<ipc::block_handle>());
        stream.expect(block.data(), block.size(), 7);
        CHECK(stream.all_matched());
      })) {
    return;
  }
  memory_pool_properties properties;
  properties.allocation_handle_type = cudaMemHandleTypeFabric;
  std::optional<device_memory_pool> pool;
  ipc::pool_handle handle;
  try {
    handle = ipc::export_pool(pool.emplace(0, properties));
  } catch (const std::exception& refusal) {
    WARN(refusal.what());
    CHECK_THAT(refusal.what(), ContainsSubstring("fabric", Catch::CaseSensitive::No));
    return;
  }
  child importer;
  const device_memory_resource resource{*pool};
  void* p = resource.allocate(stream, KiB);
  fill(stream, p, KiB, 7);
  REQUIRE_CUDA(cudaStreamSynchronize(stream));
  const ipc::exported_block block = ipc::export_block(resource, p, KiB);
  resource.deallocate(stream, p, KiB);
  CHECK(handle.fd() == -1);
  importer.tell(handle.description());
  importer.tell(block.handle());
  importer.finish();
}

TEST_CASE("a pool that is not shareable is refused with the property to set") {
  gpu_stream stream;
  device_memory_pool pool{0};
  const device_memory_resource resource{pool};
  auto ends = ipc::channel_pair();
  void* p = resource.allocate(stream, KiB);
  CHECK_THROWS_WITH(ends.first.send(resource, p, KiB, stream), ContainsSubstring("allocation_handle_type"));
  resource.deallocate(stream, p, KiB);
  CHECK(pool.statistics().live_bytes == 0);
}
