// Sending tensors to another process. Both ends are in this one, so the machine checks their data.
#include <sys/wait.h>

#include <future>
#include <simulator/sharing_machine.hpp>
#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

template <class Condition>
bool eventually(Condition holds) {
  for (const sockets::deadline until{std::chrono::seconds{10}}; !holds();
       std::this_thread::sleep_for(std::chrono::milliseconds{1})) {
    if (until.passed()) return false;
  }
  return true;
}

struct checked_sharing_machine : simulator::sharing_machine {
  explicit checked_sharing_machine(const simulator::machine_description& description)
      : sharing_machine{description} {
    visible = {1, 2, 3};
  }

  ~checked_sharing_machine() {
    CHECK(eventually([] { return sockets::background::running() == 0; }));
    end_pools();
    for (const std::string& violation : take_all_violations()) FAIL_CHECK(violation);
    const simulator::census left = count();
    CHECK(left.pools + left.allocations + left.ranges + left.pages + left.mappings == 0);
  }
};

using sharing_stage = basic_torch_stage<checked_sharing_machine>;

char* open_at(sharing_stage& stage, const shared_block& sent, std::shared_ptr<void>& mapping) {
  mapping = stage.engine.open_shared(sent.handle, 0);
  return static_cast<char*>(mapping.get()) + sent.offset;
}

std::vector<char> bytes_in(const pages_handle& handle) {
  const std::string_view bytes = python::bytes_of(handle);
  return {bytes.begin(), bytes.end()};
}

}  // namespace

TEST_CASE("a receiver shares a tensor's memory, whatever its size and pool") {
  sharing_stage stage;
  const std::size_t size = GENERATE(std::size_t{512}, 3 * MiB, 200 * MiB);
  const bool in_graph_pool = GENERATE(false, true);
  void* block = nullptr;
  const auto make = [&] { stage.fill({stage.main}, size, 5), block = stage.fill({stage.main}, size, 1); };
  in_graph_pool ? stage.use(graph_pool, make) : make();

  std::shared_ptr<void> mapping, again;
  char* const received = open_at(stage, stage.engine.share(block), mapping);
  CHECK(received != block);
  CHECK(open_at(stage, stage.engine.share(block), again) == received);
  stage.machine.keep_busy(stage.main, 1000);
  stage.machine.expect(stage.main, received, size, 1);
  stage.machine.write(stage.main, received, size, 2);
  stage.machine.expect(stage.main, block, size, 2);
  mapping.reset();
  again.reset();
  CHECK_FALSE(stage.machine.is_busy(stage.main));  // The sender can now have the pages unmapped.
}

TEST_CASE("a tensor is on pages, and can be sent, even if it was allocated while the GPU was far behind") {
  sharing_stage stage;
  stage.machine.keep_busy(stage.main, 1'000'000'000);
  stage.machine.keep_busy(stage.side, 1'000'000'000);
  stage.free(stage.fill({stage.side}, 256 * MiB));
  void* const block = stage.fill({stage.main}, 256 * MiB);
  CHECK(pages_handle::parse(stage.engine.share(block).handle));
}

TEST_CASE("what cannot be sent or opened is refused with the reason") {
  SECTION("a GPU without pages") {
    simulator::machine_description description;
    description.gpus[0].virtual_memory = false;
    sharing_stage stage{description};
    CHECK_THROWS_SAYING(stage.engine.share(stage.allocate({stage.main}, MiB)), std::runtime_error,
                        "driver_pool");
    CHECK_THROWS_SAYING(stage.engine.share(&stage), std::runtime_error, "invalid pointer");
  }
  SECTION("a handle that is stale, damaged or another allocator's") {
    sharing_stage stage;
    void* const block = stage.allocate({stage.main}, 8 * MiB);
    const std::vector<char> handle = stage.engine.share(block).handle;
    CHECK(stage.engine.open_shared(std::vector<char>(64), 0) == nullptr);
    CHECK_THROWS_SAYING(stage.engine.open_shared({handle.begin(), handle.end() - 1}, 0), std::runtime_error,
                        "damaged");
    pages_handle gone = *pages_handle::parse(handle);
    ++gone.pages.server;
    CHECK_THROWS_SAYING(stage.engine.open_shared(bytes_in(gone), 0), std::runtime_error, "has ended");
    stage.free(block);
    stage.engine.empty_cache(no_private_pool);
    CHECK_THROWS_SAYING(stage.engine.open_shared(handle, 0), std::runtime_error, "has freed it");
  }
}

TEST_CASE("only a process that was sent a tensor gets its pages") {
  sharing_stage stage;
  const shared_block sent = stage.engine.share(stage.allocate({stage.main}, MiB));
  for (const std::uint64_t guess : {0, 1, 2}) {
    pages_handle forged = *pages_handle::parse(sent.handle);
    forged.pages.offer = guess;
    CHECK_THROWS_AS(stage.engine.open_shared(bytes_in(forged), 0), std::runtime_error);
  }
  CHECK(stage.engine.open_shared(sent.handle, 0) != nullptr);
}

TEST_CASE("a page is exported and imported once, for all its tensors and all their sends") {
  sharing_stage stage;
  std::vector<void*> blocks;
  while (blocks.size() < 60)
    blocks.push_back(stage.allocate({stage.main}, blocks.size() % 2 == 0 ? 45 * MiB : 300 * KiB));
  const std::size_t pages = stage.machine.count().pages;
  for (int send = 0; send < 3; ++send) {
    for (void* block : blocks)
      CHECK(stage.engine.open_shared(stage.engine.share(block).handle, 0) != nullptr);
    stage.engine.empty_cache(no_private_pool);
  }
  CHECK(stage.machine.calls("cuMemExportToShareableHandle") <= pages);
  CHECK(stage.machine.calls("cuMemImportFromShareableHandle") <= pages);
}

TEST_CASE("weights lie on few pages") {
  sharing_stage stage;
  const std::size_t size = GENERATE(32 * MiB, 86 * MiB, 512 * MiB);
  stage.machine.advance(1'000'000'000);
  for (int layer = 0; layer < 8; ++layer) stage.allocate({stage.main}, size);
  CHECK(stage.machine.count().pages <= 8 * ((size + 15 * MiB) / (size < 512 * MiB ? 16 * MiB : 32 * MiB)));
}

TEST_CASE("empty_cache gets back the memory of a tensor that a receiver has dropped") {
  sharing_stage stage;
  const bool in_graph_pool = GENERATE(false, true);
  void* block = nullptr;
  const auto make = [&] { block = stage.allocate({stage.main}, 200 * MiB); };
  in_graph_pool ? stage.use(graph_pool, make) : make();
  CHECK(stage.engine.open_shared(stage.engine.share(block).handle, 0) != nullptr);
  stage.free(block);
  stage.engine.empty_cache(no_private_pool);
  CHECK(stage.machine.count().page_bytes == 0);
}

TEST_CASE("a capture on a full card gets the pages that a receiver still had mapped") {
  simulator::machine_description description;
  description.gpus[0].memory = 512 * MiB;
  sharing_stage stage{description};
  void* const block = stage.allocate({stage.main}, 384 * MiB);
  CHECK(stage.engine.open_shared(stage.engine.share(block).handle, 0) != nullptr);
  stage.free(block);
  stage.device().pool().wait_for_device();
  CUgraph graph =
      stage.capture(stage.main, graph_pool, [&] { stage.free(stage.fill({stage.main}, 384 * MiB)); });
  stage.destroy(graph, graph_pool);
}

TEST_CASE("a receiver that keeps a tensor too long sees the right memory in the next one at its address") {
  sharing_stage stage;
  for (int other = 0; other < 4; ++other) stage.engine.share(stage.allocate({stage.main}, 64 * MiB));
  void* const first = stage.fill({stage.main}, 64 * MiB, 1);
  std::shared_ptr<void> stale, fresh;
  const char* const old_data = open_at(stage, stage.engine.share(first), stale);
  stage.free(first);
  stage.engine.empty_cache(no_private_pool);
  void* const second = stage.fill({stage.main}, 64 * MiB, 2);
  REQUIRE(second == first);
  stage.machine.expect(stage.main, open_at(stage, stage.engine.share(second), fresh), 64 * MiB, 2);
  stage.machine.expect(stage.main, old_data, 64 * MiB, 1);
}

TEST_CASE("the last bytes of a full pool can be sent too") {
  sharing_stage stage;
  stage.pools.set_max_pool_size(65 * MiB);
  std::vector<void*> blocks;
  CHECK_THROWS_AS(
      [&] {
        for (;;) blocks.push_back(stage.allocate({stage.main}, 700 * KiB));
      }(),
      out_of_memory);
  CHECK(blocks.size() >= 90);
  for (void* block : blocks) CHECK(pages_handle::parse(stage.engine.share(block).handle));
}

TEST_CASE("a receiver's other GPUs reach a tensor, unless the hardware forbids it") {
  simulator::machine_description description = with_gpus(3);
  description.gpus[2].peer_access = false;
  sharing_stage stage{description};
  std::shared_ptr<void> mapping;
  const char* const received = open_at(stage, stage.engine.share(stage.allocate({stage.main}, MiB)), mapping);
  CHECK(stage.machine.can_write(1, received));
  CHECK_FALSE(stage.machine.can_reach(2, received));
}

TEST_CASE("a sender that is stopped holds up only its own tensors") {
  sharing_stage stage;
  const shared_block sent = stage.engine.share(stage.allocate({stage.main}, MiB));
  pages_handle silent = *pages_handle::parse(sent.handle);
  ++silent.pages.server;
  detail::unique_fd listener = sockets::make_socket();
  address_of_server(silent.pages.server).listen(listener.get());
  std::future<void> stuck = std::async(
      std::launch::async, [&] { static_cast<void>(stage.engine.open_shared(bytes_in(silent), 0)); });
  detail::unique_fd unanswered = accept_next(listener.get());

  std::future<bool> other =
      std::async(std::launch::async, [&] { return stage.engine.open_shared(sent.handle, 0) != nullptr; });
  CHECK(other.wait_for(std::chrono::seconds{10}) == std::future_status::ready);
  CHECK(stuck.wait_for(std::chrono::seconds{0}) == std::future_status::timeout);
  listener = {};
  unanswered = {};
  CHECK(other.get());
  CHECK_THROWS_SAYING(stuck.get(), std::runtime_error, "has ended");
}

TEST_CASE("a forked child does not keep the pages of a tensor that nobody has opened") {
  sharing_stage stage;
  stage.engine.share(stage.allocate({stage.main}, 64 * MiB));
  const auto pages_open_in = [](pid_t process) {
    int found = 0;
    std::error_code closed;
    for (const auto& entry : std::filesystem::directory_iterator{"/proc/" + std::to_string(process) + "/fd"})
      found += std::filesystem::read_symlink(entry, closed).string().find("memfd:page") != std::string::npos
                   ? 1
                   : 0;
    return found;
  };
  REQUIRE(pages_open_in(getpid()) != 0);
  const pid_t child = fork();
  if (child == 0) _exit(pause());
  CHECK(eventually([&] { return pages_open_in(child) == 0; }));
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST_CASE("tensors cannot sleep while a receiver has one, and can be sent again after a wake") {
  sharing_stage stage;
  void* const block = stage.fill({stage.main}, 8 * MiB, 1);
  std::shared_ptr<void> mapping;
  open_at(stage, stage.engine.share(block), mapping);
  CHECK_THROWS_SAYING(stage.engine.sleep({}, contents::keep), std::invalid_argument, "another process has");
  mapping.reset();
  stage.engine.sleep({}, contents::keep);
  CHECK(eventually([&] { return stage.machine.count().page_bytes == 0; }));
  CHECK_THROWS_SAYING(stage.engine.share(block), std::invalid_argument, "asleep");
  stage.engine.wake({}, backups::release);
  stage.machine.write(stage.main, block, 8 * MiB, 2);
  stage.machine.expect(stage.main, open_at(stage, stage.engine.share(block), mapping), 8 * MiB, 2);
}

TEST_CASE("a tensor that is claimed while its sender falls asleep is refused, and is never a stale copy") {
  sharing_stage stage;
  const shared_block sent = stage.engine.share(stage.fill({stage.main}, 8 * MiB, 1));
  std::atomic<bool> has_tried{false};
  bool was_refused = false;
  const std::uint64_t copies = stage.machine.calls("cuMemcpyAsync");
  stage.machine.before_blocking_calls([&] {
    if (stage.machine.calls("cuMemcpyAsync") == copies || has_tried.exchange(true)) return;
    std::thread{[&] {
      try {
        stage.engine.open_shared(sent.handle, 0);
      } catch (const std::exception& error) {
        was_refused = std::string_view{error.what()}.find("put it to sleep") != std::string_view::npos;
      }
    }}.join();
  });
  stage.engine.sleep({}, contents::keep);
  stage.machine.before_blocking_calls({});
  CHECK(was_refused);
}
