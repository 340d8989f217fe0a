// Sending tensors to another process. Both ends are in this one, so the machine checks their data.
#include <future>
#include "stage.hpp"

using namespace cupool;
using namespace cupool::test;

namespace {

char* open_at(torch_stage& stage, const shared_block& sent, std::shared_ptr<void>& mapping) {
  mapping = stage.engine.open_shared(sent.handle, 0);
  return static_cast<char*>(mapping.get()) + sent.offset;
}

std::vector<char> bytes_in(const pages_handle& handle) {
  const std::string_view bytes = python::bytes_of(handle);
  return {bytes.begin(), bytes.end()};
}

}  // namespace

TEST_CASE("a receiver shares a tensor's memory, whatever its size and pool") {
  torch_stage stage;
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
}

TEST_CASE("a tensor is on pages, and can be sent, even if it was allocated while the GPU was far behind") {
  torch_stage stage;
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
    torch_stage stage{description};
    CHECK_THROWS_SAYING(stage.engine.share(stage.allocate({stage.main}, MiB)), std::runtime_error,
                        "driver_pool");
    CHECK_THROWS_SAYING(stage.engine.share(&stage), std::runtime_error, "invalid pointer");
  }
  SECTION("a handle that is stale, damaged or another allocator's") {
    torch_stage stage;
    void* const block = stage.allocate({stage.main}, 8 * MiB);
    const std::vector<char> handle = stage.engine.share(block).handle;
    CHECK(stage.engine.open_shared(std::vector<char>(64), 0) == nullptr);
    CHECK_THROWS_SAYING(stage.engine.open_shared({handle.begin(), handle.end() - 1}, 0), std::runtime_error,
                        "damaged");
    pages_handle gone = *pages_handle::parse(handle);
    ++gone.server.name;
    CHECK_THROWS_SAYING(stage.engine.open_shared(bytes_in(gone), 0), std::runtime_error, "has ended");
    stage.free(block);
    stage.engine.empty_cache(no_private_pool);
    CHECK_THROWS_SAYING(stage.engine.open_shared(handle, 0), std::runtime_error, "has freed it");
  }
}

TEST_CASE("only a process that was sent a tensor gets a page") {
  torch_stage stage;
  const pages_handle sent =
      *pages_handle::parse(stage.engine.share(stage.allocate({stage.main}, MiB)).handle);
  const bool knows_secret = GENERATE(true, false);
  const detail::unique_fd socket = sockets::make_socket();
  REQUIRE(sent.server.address().connect(socket.get()) == 0);
  const page_question question{knows_secret ? sent.server.of_receiver : server_key::secret{}, 0,
                               sent.span.base};
  REQUIRE(sockets::try_send(socket.get(), python::bytes_of(question)) == sockets::transfer::done);
  page_answer answer{};
  CHECK(receive(socket.get(), sockets::deadline{std::chrono::seconds{30}}, answer) == knows_secret);
}

TEST_CASE("the last bytes of a full pool can be sent too") {
  torch_stage stage;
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
  torch_stage stage{description};
  std::shared_ptr<void> mapping;
  const char* const received = open_at(stage, stage.engine.share(stage.allocate({stage.main}, MiB)), mapping);
  CHECK(stage.machine.can_write(1, received));
  CHECK_FALSE(stage.machine.can_reach(2, received));
}

TEST_CASE("a sender that is stopped holds up only its own tensors") {
  torch_stage stage;
  const shared_block sent = stage.engine.share(stage.allocate({stage.main}, MiB));
  pages_handle silent = *pages_handle::parse(sent.handle);
  ++silent.server.name;
  detail::unique_fd listener = sockets::make_socket();
  silent.server.address().listen(listener.get());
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
