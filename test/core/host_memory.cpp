// Sleep and overflow on a simulated machine: what they ask of the host, and every step that can fail.
#include <core/marked_blocks.hpp>
#include <core/simulated.hpp>
#include <filesystem>
#include <fstream>
#include <src/base/host_room.hpp>

using namespace cupool;
using namespace cupool::test;

namespace {

struct filled_pool {
  explicit filled_pool(const simulator::machine_description& description = {},
                       const memory_pool_properties& properties = {})
      : machine{description}, pool{on_pages, properties} {}
  filled_pool(const filled_pool&) = delete;
  filled_pool& operator=(const filled_pool&) = delete;
  ~filled_pool() { clear(); }

  void* add(std::size_t bytes) {
    blocks.emplace_back(pool.allocate(stream, bytes), bytes);
    machine.write(stream, blocks.back().first, bytes, static_cast<std::uint32_t>(blocks.size()));
    return blocks.back().first;
  }

  void check() {
    std::uint32_t value = 0;
    for (const auto& [pointer, bytes] : blocks) machine.expect(stream, pointer, bytes, ++value);
    pool.access().validate();
    for (const std::string& violation : machine.take_violations()) FAIL(violation);
  }

  void clear() {
    for (const auto& [pointer, bytes] : std::exchange(blocks, {})) pool.free(stream, pointer);
  }

  checked_machine machine;
  const subject pool;
  const memory_pool_base& handle = pool.pool();
  CUstream stream = machine.create_stream();
  std::vector<std::pair<void*, std::size_t>> blocks;
};

/// Runs `trial(stage, arm)` with each call of each symbol failing in turn. `arm` starts the count.
template <class Trial>
void fail_each_step(const memory_pool_properties& properties, Trial trial) {
  const auto [symbol, error] =
      GENERATE(table<const char*, CUresult>({{"cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY},
                                             {"cuMemCreate", CUDA_ERROR_UNKNOWN},
                                             {"cuMemMap", CUDA_ERROR_OUT_OF_MEMORY},
                                             {"cuMemSetAccess", CUDA_ERROR_UNKNOWN},
                                             {"cuMemUnmap", CUDA_ERROR_UNKNOWN},
                                             {"cuMemcpyAsync", CUDA_ERROR_UNKNOWN},
                                             {"cuStreamSynchronize", CUDA_ERROR_UNKNOWN},
                                             {"cuStreamCreate", CUDA_ERROR_UNKNOWN},
                                             {"cuCtxSynchronize", CUDA_ERROR_UNKNOWN},
                                             {"cuMemHostRegister_v2", CUDA_ERROR_OUT_OF_MEMORY},
                                             {"cuMemHostUnregister", CUDA_ERROR_UNKNOWN}}));
  for (int spared = 0;; ++spared) {
    CAPTURE(symbol, error, spared);
    filled_pool stage{{}, properties};
    trial(stage, [&, name = symbol, code = error] { stage.machine.fail(name, code, 1, spared); });
    stage.machine.fail(symbol, error, 0);
    stage.clear();
    REQUIRE(stage.pool.drains());
    if (stage.machine.failed_symbols().empty()) return;
  }
}

/// Says whether it worked.
template <class Step>
bool survives(Step step) {
  try {
    return step(), true;
  } catch (const cuda_error&) {
    return false;
  } catch (const out_of_memory&) {
    return false;
  }
}

}  // namespace

TEST_CASE("a sleep or a wake that fails at any step loses nothing, whichever call follows") {
  const bool retries = GENERATE(false, true);
  fail_each_step({}, [&](filled_pool& stage, auto arm) {
    for (const std::size_t bytes : {4 * KiB, 3 * MiB, 10 * MiB}) stage.add(bytes);
    arm();
    for (const backups afterwards : {backups::keep, backups::release}) {
      if (!survives([&] { stage.handle.sleep(); })) {
        if (!stage.handle.is_asleep()) stage.check();
        if (retries) stage.handle.sleep();
      }
      if (!survives([&] { stage.handle.wake(afterwards); })) {
        if (!stage.handle.is_asleep()) stage.check();
        if (retries) stage.handle.sleep();
        stage.handle.wake(afterwards);
      }
      stage.check();
    }
  });
}

TEST_CASE("overflow that fails at any step, or its way back, loses nothing") {
  fail_each_step(overflowing(16 * MiB, 64 * MiB), [&](filled_pool& stage, auto arm) {
    void* const ballast = stage.pool.allocate(stage.stream, 12 * MiB);
    arm();
    for (const std::size_t bytes : {10 * MiB, 4 * KiB}) {
      if (!survives([&] { stage.add(bytes); })) stage.add(bytes);
    }
    stage.check();
    stage.pool.free(stage.stream, ballast);
    if (!survives([&] { stage.handle.wake(); })) stage.check();
    survives([&] { stage.handle.wake(); });
    stage.check();
  });
}

TEST_CASE("a wake that runs out halfway gives the card back what it has taken") {
  filled_pool stage;
  stage.add(256 * MiB);
  stage.handle.sleep();
  stage.machine.fail("cuMemCreate", CUDA_ERROR_OUT_OF_MEMORY, 1, 3);
  CHECK_THROWS_AS(stage.handle.wake(), out_of_memory);
  CHECK((stage.handle.is_asleep() && stage.machine.count().page_bytes == 0));
  stage.handle.wake();
  stage.check();
}

TEST_CASE("a kernel that touches sleeping memory finds nothing mapped") {
  filled_pool stage;
  const void* const block = stage.add(MiB);
  stage.handle.sleep();
  stage.machine.expect(stage.stream, block, MiB, 1);
  CHECK(stage.machine.take_violations().at(0) == "an address was used that is not mapped, or has no access");
}

TEST_CASE("a sleep for which the host has no room leaves the pool awake") {
  filled_pool stage;
  stage.add(64 * MiB);
  stage.machine.set_host_room(32 * MiB);
  CHECK_THROWS_SAYING(stage.handle.sleep(), out_of_memory,
                      "to sleep takes 64.0 MiB, but the host has room for 32.0 MiB");
  CHECK_FALSE(stage.handle.is_asleep());
  stage.add(256);
  stage.check();
  stage.handle.sleep(contents::discard);
  CHECK(stage.machine.count().page_bytes == 0);
}

TEST_CASE("backups go back to the system at a wake, unless they are kept for the next round") {
  filled_pool stage;
  stage.add(600 * MiB);
  stage.handle.sleep();
  stage.handle.wake(backups::keep);
  const std::size_t pinned = stage.machine.count().allocations;
  CHECK(pinned != 0);
  stage.machine.set_host_room(0);
  const std::uint64_t registrations = stage.machine.calls("cuMemHostRegister_v2");
  stage.handle.sleep();
  stage.handle.wake(backups::keep);
  CHECK(stage.machine.calls("cuMemHostRegister_v2") == registrations);
  stage.check();
  stage.handle.wake();
  CHECK(stage.machine.count().allocations == 0);
  CHECK_THROWS_AS(stage.handle.sleep(), out_of_memory);
}

TEST_CASE("a sleep works on several threads") {
  simulator::machine_description description;
  description.cores = 4;
  filled_pool stage{description};
  for (const std::size_t bytes : {4 * KiB, 3 * MiB, 300 * MiB, 100 * MiB}) stage.add(bytes);
  for (const backups afterwards : {backups::release, backups::keep, backups::release}) {
    stage.handle.sleep();
    stage.handle.wake(afterwards);
    stage.check();
  }
}

TEST_CASE("access from other GPUs lasts through a sleep, can change during one, and covers overflow") {
  filled_pool stage{with_gpus(3), overflowing(16 * MiB, 16 * MiB)};
  stage.handle.enable_access_from(1);
  const char* const block = static_cast<char*>(stage.add(24 * MiB));
  CHECK(
      (stage.machine.is_on_host_page(block + 16 * MiB) && !stage.machine.is_on_host_page(block + 15 * MiB)));
  stage.handle.sleep();
  stage.handle.enable_access_from(2, peer_access::read_only);
  stage.handle.wake();
  for (const char* part : {block, block + 16 * MiB})
    CHECK((stage.machine.can_write(1, part) && stage.machine.can_reach(2, part) &&
           !stage.machine.can_write(2, part)));
  stage.check();
}

TEST_CASE("host pages serve the next overflow, within the limit, until a trim") {
  filled_pool stage{{}, overflowing(32 * MiB, 64 * MiB)};
  stage.add(32 * MiB);
  const auto overflow = [&](std::size_t bytes) {
    stage.pool.free(stage.stream, stage.pool.allocate(stage.stream, bytes));
  };
  overflow(64 * MiB);
  const std::uint64_t created = stage.machine.calls("cuMemCreate");
  overflow(64 * MiB), overflow(32 * MiB);
  CHECK(stage.machine.calls("cuMemCreate") == created);
  overflow(50 * MiB);
  CHECK(stage.machine.count().host_page_bytes <= 64 * MiB);
  stage.pool.trim();
  CHECK(stage.machine.count().host_page_bytes == 0);
}

TEST_CASE("a job that fits makes the same driver calls with overflow as without") {
  std::vector<std::uint64_t> calls;
  for (const std::size_t most : {0 * MiB, 64 * MiB}) {
    filled_pool stage{{}, overflowing(64 * MiB, most)};
    const std::uint64_t before = stage.machine.calls();
    for (std::size_t round = 1; round <= 20; ++round)
      stage.add(round * 3 * MiB), stage.add(KiB), stage.clear();
    calls.push_back(stage.machine.calls() - before);
  }
  CHECK(calls[0] == calls[1]);
}

TEST_CASE("overflow throws where the host has no room, and is refused where the GPU cannot map it") {
  {
    filled_pool stage{{}, overflowing(32 * MiB, 64 * MiB)};
    stage.machine.set_host_room(8 * MiB);
    CHECK_THROWS_AS(stage.add(48 * MiB), out_of_memory);
    CHECK(stage.machine.count().page_bytes + stage.machine.count().host_page_bytes == 0);
    stage.add(40 * MiB);
  }
  simulator::machine_description description;
  description.gpus[0].host_pages = false;
  const checked_machine machine{description};
  CHECK_THROWS_SAYING(subject(on_pages, overflowing(0, MiB)), cuda_error, "cannot map pages of host memory");
}

TEST_CASE("a pool that has overflowed keeps to a limit that is lowered") {
  filled_pool stage{{}, overflowing(64 * MiB, 64 * MiB)};
  void* const ballast = stage.pool.allocate(stage.stream, 64 * MiB);
  stage.add(32 * MiB);
  stage.pool.free(stage.stream, ballast);
  stage.handle.set_max_pool_size(40 * MiB);
  stage.add(40 * MiB);
  CHECK(stage.pool.statistics().host_bytes == 32 * MiB);
  stage.add(8 * MiB);
  CHECK(stage.pool.statistics().host_bytes == 40 * MiB);
  stage.check();
}

TEST_CASE("the host's room is the least that the machine and each of the process's control groups leave") {
  namespace fs = std::filesystem;
  const fs::path root = fs::temp_directory_path() / ("cupool-room-" + std::to_string(::getpid()));
  const auto save = [&](const std::string& name, const std::string& text) {
    fs::create_directories((root / name).parent_path());
    std::ofstream{root / name} << text << '\n';
  };
  const auto mebibytes = [](std::size_t count) { return std::to_string(count * MiB); };
  const auto room = [&] { return detail::read_host_room(root) / MiB + 256; };
  save("proc/meminfo", "MemTotal: 9000000 kB\nMemFree: 5 kB\nMemAvailable:    8388608 kB");
  CHECK(room() == 8192);
  save("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n0::/pod/job");
  save("sys/fs/cgroup/pod/job/memory.max", "max");
  save("sys/fs/cgroup/pod/memory.max", mebibytes(4096));
  save("sys/fs/cgroup/pod/memory.current", mebibytes(3000));
  save("sys/fs/cgroup/pod/memory.stat",
       "anon 7\ninactive_file " + mebibytes(600) + "\nactive_file " + mebibytes(400));
  CHECK(room() == 2096);
  save("sys/fs/cgroup/memory/memory.limit_in_bytes", mebibytes(1024));  // As a container sees its own group.
  save("sys/fs/cgroup/memory/memory.usage_in_bytes", mebibytes(24));
  CHECK(room() == 1000);
  fs::remove_all(root);
  CHECK(detail::read_host_room() != SIZE_MAX - 256 * MiB);
}
