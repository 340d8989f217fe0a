// Order and lifetime between real processes on the GPU.
#include "gpu_fixture.hpp"

#include <catch2/generators/catch_generators.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

// A capped pool has room for one big block, so allocating another shows whether the first came back.
constexpr std::size_t cap = 64 * MiB;
constexpr std::size_t big = 40 * MiB;

template <class Resource>
bool big_block_fits(const Resource& resource, cudaStream_t stream) {
  try {
    void* p = resource.allocate(stream, big);
    fill(stream, p, big, 999);
    resource.deallocate(stream, p, big);
    return true;
  } catch (const out_of_memory&) {
    return false;
  }
}

}  // namespace

TEST_CASE("the receiving stream sees what the sending stream had queued, and neither host waits") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        for (int round = 0; round < pool_variants; ++round) {
          const ipc::buffer buffer = parent.channel.receive(stream, patience);
          stream.expect(buffer, 1);
          std::this_thread::sleep_for(100ms);
          CHECK(stream.busy());
          parent.tell();
          CHECK(stream.all_matched());
          CHECK_NOTHROW(buffer.check());
        }
      })) {
    return;
  }
  child importer;
  for_each_pool([&](const auto& resource) {
    void* p = resource.allocate(stream, MiB);
    stream.hold_up();
    fill(stream, p, MiB, 1);
    importer.channel.send(resource, p, MiB, stream);
    resource.deallocate(stream, p, MiB);
    importer.hear();
    CHECK(stream.busy());
    stream.let_go();
    importer.channel.wait_released(patience);
  });
  importer.finish();
}

TEST_CASE("a block that the exporter freed first is reused only after the importer's queued work") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        for (int round = 0; round < pool_variants; ++round) {
          ipc::buffer small = parent.channel.receive(stream, patience);
          ipc::buffer large = parent.channel.receive(stream, patience);
          stream.hold_up();
          stream.expect(small, 2);
          stream.expect(large, 3);
          small.release();
          large.release();
          parent.tell();
          parent.hear();
          CHECK(stream.busy());
          stream.let_go();
          CHECK(stream.all_matched());
        }
      })) {
    return;
  }
  child importer;
  for_each_pool(
      [&](const auto& resource) {
        send_pattern(importer.channel, resource, 4 * KiB, 2, stream);
        send_pattern(importer.channel, resource, big, 3, stream);
        importer.hear();
        void* p = resource.allocate(stream, 4 * KiB);
        fill(stream, p, 4 * KiB, 999);
        resource.deallocate(stream, p, 4 * KiB);
        CHECK_FALSE(big_block_fits(resource, stream));
        REQUIRE_CUDA(cudaStreamSynchronize(stream));
        CHECK(importer.channel.outstanding() == 2);
        importer.tell();
        importer.channel.wait_released(patience);
        CHECK(big_block_fits(resource, stream));
      },
      cap);
  importer.finish();
}

TEST_CASE("a buffer on a per-thread stream is released behind that stream's work by any thread") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        ipc::buffer buffer = parent.channel.receive(cudaStreamPerThread, patience);
        stream.hold_up();
        cudaEvent_t held = nullptr;
        REQUIRE_CUDA(cudaEventCreate(&held));
        REQUIRE_CUDA(cudaEventRecord(held, stream));
        REQUIRE_CUDA(cudaStreamWaitEvent(cudaStreamPerThread, held));
        std::thread{[&] { buffer.release(); }}.join();
        parent.tell();
        parent.hear();
        stream.let_go();
        parent.hear();
      })) {
    return;
  }
  child importer;
  send_pattern(importer.channel, device_memory_resource{device_memory_pool{0, shareable()}}, KiB, 1, stream);
  importer.hear();
  CHECK(failure_of([&] { importer.channel.wait_released(500ms); }) == ipc::errc::timed_out);
  importer.tell();
  importer.channel.wait_released(patience);
  importer.tell();
  importer.finish();
}

TEST_CASE("a block received twice shares one mapping, and outlives the first release") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        for (int round = 0; round < pool_variants; ++round) {
          ipc::buffer first = parent.channel.receive(stream, patience);
          const ipc::buffer second = parent.channel.receive(stream, patience);
          CHECK(first.data() == second.data());
          first.release();
          parent.hear();
          stream.expect(second, 4);
          CHECK(stream.all_matched());
        }
      })) {
    return;
  }
  child importer;
  for_each_pool(
      [&](const auto& resource) {
        void* p = resource.allocate(stream, big);
        fill(stream, p, big, 4);
        importer.channel.send(resource, p, big, stream);
        importer.channel.send(resource, p, big, stream);
        resource.deallocate(stream, p, big);
        importer.channel.wait_released(patience, 1);
        CHECK_FALSE(big_block_fits(resource, stream));
        importer.tell();
        importer.channel.wait_released(patience);
        resource.pool().trim_to(0);
        CHECK(bytes_in(resource.pool()) == 0);
      },
      cap);
  importer.finish();
}

TEST_CASE("a block returns when the last of two importers lets go, even after its channel closed") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        const ipc::buffer buffer = parent.channel.receive(stream, patience);
        parent.channel.close();
        parent.tell();
        parent.hear();
        stream.expect(buffer, 5);
        CHECK(stream.all_matched());
      })) {
    return;
  }
  child importers[2];
  device_memory_pool pool{0, shareable(true, cap)};
  const device_memory_resource resource{pool};
  void* p = resource.allocate(stream, big);
  fill(stream, p, big, 5);
  for (child& importer : importers) importer.channel.send(resource, p, big, stream);
  resource.deallocate(stream, p, big);
  for (child& importer : importers) {
    importer.hear();
    importer.channel.close();
  }
  for (child& importer : importers) {
    CHECK_FALSE(big_block_fits(resource, stream));
    importer.tell();
    importer.finish();
  }
  CHECK(eventually([&] { return big_block_fits(resource, stream); }));
}

TEST_CASE("a block that is never received returns when the importer closes the channel") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        if (parent.hear<bool>()) parent.channel.receive(stream, patience);
        parent.hear();
        parent.channel.close();
        parent.hear();
      })) {
    return;
  }
  const bool receives_the_first = GENERATE(false, true);
  child importer;
  importer.tell(receives_the_first);
  device_memory_pool pool{0, shareable(true, cap)};
  const device_memory_resource resource{pool};
  send_pattern(importer.channel, resource, KiB, 6, stream);
  send_pattern(importer.channel, resource, big, 6, stream);
  CHECK_FALSE(big_block_fits(resource, stream));
  importer.tell();
  CHECK(failure_of([&] { importer.channel.wait_released(patience); }) == ipc::errc::peer_closed);
  CHECK(eventually([&] { return big_block_fits(resource, stream); }));
  importer.tell();
  importer.finish();
}

TEST_CASE("a killed importer's block returns, but not while its kernel still writes") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        const ipc::buffer buffer = parent.channel.receive(stream, patience);
        stream.hold_up(buffer.data());
        parent.hear();
      })) {
    return;
  }
  child importer;
  pinned_memory_pool pool{shareable(true, cap)};
  const pinned_memory_resource resource{pool};
  void* p = resource.allocate_sync(big);
  volatile std::uint64_t& first_word = *static_cast<std::uint64_t*>(p);
  first_word = 0;
  importer.channel.send(resource, p, big, stream);
  REQUIRE(eventually([&] { return first_word != 0; }));

  importer.kill();
  CHECK(failure_of([&] { importer.channel.wait_released(patience); }) == ipc::errc::peer_lost);
  first_word = 0;
  std::this_thread::sleep_for(200ms);
  CHECK(first_word == 0);

  CHECK(failure_of([&] { importer.channel.send(resource, p, big, stream); }) == ipc::errc::peer_closed);
  resource.deallocate_sync(p, big);
  CHECK(eventually([&] { return big_block_fits(resource, stream); }));
}

TEST_CASE("an exporter that is killed or faults gives errors in place of a hung stream") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        device_memory_pool pool{0, shareable()};
        const device_memory_resource resource{pool};
        const bool faults = parent.hear<bool>();
        send_pattern(parent.channel, resource, KiB, 7, stream);
        parent.hear();
        stream.hold_up();
        if (faults) fault(stream);
        send_pattern(parent.channel, resource, KiB, 8, stream);
        send_pattern(parent.channel, resource, KiB, 9, stream);
        parent.tell();
        parent.hear();
        stream.let_go();
        parent.hear();
      })) {
    return;
  }
  const bool faults = GENERATE(false, true);
  CAPTURE(faults);
  child exporter;
  exporter.tell(faults);
  ipc::buffer complete = exporter.channel.receive(stream, patience);
  REQUIRE_CUDA(cudaStreamSynchronize(stream));
  exporter.tell();
  exporter.hear();
  ipc::buffer unfinished = exporter.channel.receive(stream, patience);
  stream.expect(complete, 7);
  REQUIRE(stream.busy());

  faults ? exporter.tell() : exporter.kill();
  REQUIRE(eventually([&] { return !stream.busy(); }));
  CHECK(stream.all_matched());
  CHECK_NOTHROW(complete.check());
  CHECK(failure_of([&] { unfinished.check(); }) == ipc::errc::peer_lost);
  CHECK(failure_of([&] { exporter.channel.receive(stream, patience); }) == ipc::errc::peer_lost);

  complete.release();
  unfinished.release();
  exporter.channel.close();
  CHECK(links_end());
}

TEST_CASE("a buffer outlives the exporter's pool, channel and process") {
  gpu_stream stream;
  if (child_runs([&](peer& parent) {
        for_each_pool([&](const auto& resource) { send_pattern(parent.channel, resource, MiB, 10, stream); });
        parent.channel.close();
        REQUIRE_CUDA(cudaStreamSynchronize(stream));
        parent.hear();
      })) {
    return;
  }
  child exporter;
  std::vector<ipc::buffer> buffers;
  buffers.reserve(pool_variants);
  buffers.push_back(exporter.channel.receive(stream, patience));
  exporter.tell();
  exporter.finish();
  while (buffers.size() < pool_variants) buffers.push_back(exporter.channel.receive(stream, patience));
  CHECK(failure_of([&] { exporter.channel.receive(stream, patience); }) == ipc::errc::peer_closed);
  for (const ipc::buffer& buffer : buffers) {
    stream.expect(buffer, 10);
    CHECK_NOTHROW(buffer.check());
  }
  CHECK(stream.all_matched());
}

TEST_CASE("sharing refuses a capturing stream, and leaves another stream's capture intact") {
  gpu_stream stream;
  gpu_stream capturing;
  const auto begin = [&] { REQUIRE_CUDA(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeGlobal)); };
  const auto end = [&] {
    cudaGraph_t graph = nullptr;
    REQUIRE_CUDA(cudaStreamEndCapture(capturing, &graph));
    REQUIRE_CUDA(cudaGraphDestroy(graph));
  };
  if (child_runs([&](peer& parent) {
        begin();
        CHECK_THROWS_AS(parent.channel.receive(capturing, patience), std::invalid_argument);
        stream.expect(parent.channel.receive(stream, patience), 11);
        parent.channel.close();
        CHECK(links_end());
        end();
        CHECK(stream.all_matched());
      })) {
    return;
  }
  child importer;
  device_memory_pool pool{0, shareable()};
  const device_memory_resource resource{pool};
  void* p = resource.allocate(stream, KiB);
  fill(stream, p, KiB, 11);
  begin();
  CHECK_THROWS_AS(importer.channel.send(resource, p, KiB, capturing), std::invalid_argument);
  importer.channel.send(resource, p, KiB, stream);
  importer.finish();
  end();
  resource.deallocate(stream, p, KiB);
}

TEST_CASE("1000 rounds of create, share and destroy on four threads leave the descriptors flat") {
  gpu_stream streams[4];
  const auto run = [&](const auto& round) {
    const auto batch = [&](int rounds) {
      std::atomic<int> passed{0};
      std::vector<std::thread> threads;
      threads.reserve(4);
      for (gpu_stream& stream : streams) {
        threads.emplace_back([&] {
          for (int i = 0; i < rounds / 4; ++i) passed += round(stream, i);
        });
      }
      for (std::thread& thread : threads) thread.join();
      CHECK(passed == rounds);
      CHECK(links_end());
      return count_descriptors();
    };
    const int inheritable = count_descriptors().inheritable;
    const descriptor_count warm = batch(40);
    const descriptor_count after = batch(1000);
    CHECK(after.open <= warm.open);
    CHECK(after.inheritable == inheritable);
  };

  if (child_runs([&](peer& parent) {
        const std::string path = parent.hear<std::array<char, 100>>().data();
        run([&](gpu_stream& stream, int round) {
          ipc::channel channel = ipc::connect(path, patience);
          const ipc::buffer buffer = channel.receive(stream, patience);
          stream.expect(buffer, buffer.metadata_as<std::uint64_t>());
          const bool matched = stream.all_matched();
          if (round % 5 != 0) return matched;
          // An import that gets as far as the driver: the descriptor is no pool.
          device_memory_pool pool{0, shareable()};
          const ipc::pool_handle wrong{ipc::export_pool(pool).description(),
                                       ::open("/dev/null", O_RDONLY | O_CLOEXEC)};
          try {
            const ipc::imported_pool imported{wrong};
            return false;
          } catch (const cuda_error&) {
            return matched;
          }
        });
      })) {
    return;
  }
  const temporary_folder folder;
  std::array<char, 100> path{};
  (folder / "socket").copy(path.data(), path.size() - 1);
  ipc::listener listener{path.data()};
  child importer;
  importer.tell(path);
  run([&](gpu_stream& stream, int round) {
    ipc::channel channel = listener.accept(patience);
    device_memory_pool pool{0, shareable(round % 2 == 0, cap)};
    send_pattern(channel, device_memory_resource{pool}, KiB, round, stream);
    channel.wait_released(patience);
    return true;
  });
  importer.finish();
}
