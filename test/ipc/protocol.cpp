// Sockets, trust, and what a channel does with messages that a test has damaged on their way.
#include <catch2/generators/catch_generators.hpp>
#include <fstream>
#include <functional>
#include <src/ipc/rendezvous.hpp>

#include "sample_messages.hpp"
#include "simulated_sharing.hpp"

using namespace cupool;
using namespace cupool::test;
using namespace cupool::ipc::detail;
using ipc::errc;

namespace {

/// A real first message, taken off the channel.
struct intercepted {
  buffer_message message{};
  std::size_t length = sizeof message;
  packet original;

  explicit intercepted(const ipc::channel& from) {
    REQUIRE(try_receive(from.fd(), original) == transfer::done);
    message = read_record<buffer_message>(original.bytes());
  }

  void deliver(const ipc::channel& through) {
    attachments attached;
    for (const unique_fd& fd : original.fds) {
      if (fd) attached.add(fd.get());
    }
    std::string bytes{bytes_of(message)};
    bytes.resize(length);
    REQUIRE(try_send(through.fd(), bytes, {}, attached) == transfer::done);
    original.fds = {};
  }
};

unique_fd null_file() { return unique_fd{::open("/dev/null", O_RDONLY | O_CLOEXEC)}; }

void leave_stale_socket(const std::string& path) {
  REQUIRE(socket_address{path}.bind(make_socket().get()) == 0);
}

unsigned mode_of(const std::string& path) {
  return static_cast<unsigned>(std::filesystem::status(path).permissions());
}

}  // namespace

TEST_CASE("each kind of damage to a message has its own error, and leaks nothing") {
  struct damage {
    const char* name;
    errc expected;
    void (*apply)(intercepted&);
  };
  static const damage all[] = {
      {"empty", errc::short_message, [](intercepted& m) { m.length = 0; }},
      {"half a header", errc::short_message, [](intercepted& m) { m.length = 8; }},
      {"one byte short", errc::short_message, [](intercepted& m) { --m.length; }},
      {"honestly short", errc::short_message,
       [](intercepted& m) { m.length = m.message.header.length = 100; }},
      {"too long", errc::long_message, [](intercepted& m) { m.length = m.message.header.length = 5000; }},
      {"version", errc::unknown_version, [](intercepted& m) { m.message.header.version = 2; }},
      {"block version", errc::unknown_version, [](intercepted& m) { m.message.block.version = 0; }},
      {"magic", errc::malformed_message, [](intercepted& m) { m.message.header.magic = 0; }},
      {"flags", errc::malformed_message, [](intercepted& m) { m.message.header.flags |= 4; }},
      {"slot", errc::malformed_message, [](intercepted& m) { m.message.slot = slot_count; }},
      {"used ticket", errc::malformed_message, [](intercepted& m) { m.message.ticket = 0; }},
      {"driver bytes", errc::malformed_message, [](intercepted& m) { m.message.block.driver[3] ^= 1; }},
      {"size", errc::out_of_bounds, [](intercepted& m) { m.message.block.size = GiB; }},
      {"wrapping offset", errc::out_of_bounds, [](intercepted& m) { m.message.block.offset = SIZE_MAX - 8; }},
      {"huge segment", errc::out_of_bounds, [](intercepted& m) { m.message.block.segment_size = 6 * GiB; }},
      {"size beyond the mapping", errc::out_of_bounds,
       [](intercepted& m) { m.message.block.size = m.message.block.segment_size = GiB; }},
      {"segment beyond the mapping", errc::out_of_bounds,
       [](intercepted& m) { m.message.block.segment_size = GiB; }},
      {"device memory called pinned", errc::malformed_message,
       [](intercepted& m) {
         m.message.pool.memory = memory_kind::pinned;
         m.message.pool.device = {};
         m.message.pool.numa_node = 0;
       }},
      {"no pool descriptor", errc::missing_descriptor, [](intercepted& m) { m.original.fds[2].reset(); }},
      {"a surplus descriptor", errc::malformed_message,
       [](intercepted& m) { m.original.fds[3] = null_file(); }},
      {"no lifeline", errc::missing_descriptor, [](intercepted& m) { m.original.fds[0] = null_file(); }},
      {"a board that can shrink", errc::missing_descriptor,
       [](intercepted& m) {
         m.original.fds[1].reset(::memfd_create("unsealed", MFD_CLOEXEC));
         REQUIRE(::ftruncate(m.original.fds[1].get(), board::size) == 0);
       }},
  };
  for (const damage& item : all) {
    INFO(item.name);
    simulated_channel machine;
    machine.send();
    intercepted first{machine.receiver};
    item.apply(first);
    first.deliver(machine.sender);
    CHECK(failure_of([&] { machine.receive(); }) == item.expected);
    CHECK(machine.all_come_back());
  }
}

TEST_CASE_METHOD(simulated_channel,
                 "a message that contradicts earlier ones ends the channel, but no held buffer") {
  send(KiB, 1);
  const ipc::buffer held = receive();
  send();
  intercepted second{receiver};
  SECTION("sequence") { ++second.message.sequence; }
  SECTION("slot in use") { second.message.slot = 0; }
  SECTION("unknown grant") { ++second.message.grant; }
  SECTION("another pool") { second.message.pool.id = second.message.block.pool = {1}; }
  second.deliver(sender);
  send();
  CHECK(failure_of([&] { receive(); }) == errc::malformed_message);
  CHECK(failure_of([&] { receive(); }) == errc::malformed_message);
  CHECK(eventually([&] { return settle(), sender.outstanding() == 1; }));
  expect(in, held.data(), KiB, 1);
}

TEST_CASE_METHOD(simulated_channel, "a receiver that hung up keeps its buffers until its process is gone") {
  send();
  settle();
  intercepted first{receiver};
  auto [process, keeps_it_alive] = make_socket_pair();
  attachments attached;
  attached.add(process.get());
  const int line = first.original.fds[0].get();
  REQUIRE(try_send(line, bytes_of(make_control(message_type::attached, 0)), {}, attached) == transfer::done);
  if (GENERATE(false, true)) REQUIRE(try_send(line, "nonsense") == transfer::done);
  first.original.fds = {};
  CHECK(failure_of([&] { sender.wait_released(200ms); }) == errc::timed_out);
  keeps_it_alive.reset();
  CHECK(failure_of([&] { sender.wait_released(patience); }) == errc::peer_lost);
}

TEST_CASE("messages are byte for byte those that release 1.0 wrote") {
  std::ifstream file{CUPOOL_STORED_MESSAGES, std::ios::binary};
  const std::string stored{std::istreambuf_iterator<char>{file}, {}};
  const std::string_view first = std::string_view{stored}.substr(0, 280),
                         second = std::string_view{stored}.substr(280);
  CHECK(bytes_of(decode_buffer(first, 3).message) == bytes_of(sample_message()));
  CHECK(bytes_of(decode_control(second, 0)) == bytes_of(make_control(message_type::unmap, 8)));
}

TEST_CASE("messages about pages are byte for byte those that release 1.9 wrote") {
  std::ifstream file{CUPOOL_STORED_PAGE_MESSAGES, std::ios::binary};
  const std::string stored{std::istreambuf_iterator<char>{file}, {}};
  CHECK(stored == sample_pages().append(bytes_of(sample_paged_buffer())));
  CHECK(decode_pages(stored.substr(0, 184), 4).pages.at(1).size == 8 * MiB);
  CHECK(is_on_pages(decode_buffer(stored.substr(184), 0).message));
}

TEST_CASE("damaged pages, and a buffer that lies beside its pages, are refused") {
  const auto with_page = [](page_record page, std::size_t descriptors = 4) {
    return failure_of([&] { decode_pages(sample_pages().replace(160, 24, bytes_of(page)), descriptors); });
  };
  CHECK_FALSE(with_page({first_page_grant + 1, 0, 2 * MiB}));
  CHECK(with_page({first_page_grant + 1, 0, 2 * MiB}, 3) == errc::missing_descriptor);
  CHECK(with_page({1, 0, 2 * MiB}) == errc::malformed_message);
  CHECK(with_page({first_page_grant + 1, MiB, 2 * MiB}) == errc::malformed_message);
  CHECK(with_page({first_page_grant + 1, 0, 0}) == errc::out_of_bounds);
  CHECK(with_page({first_page_grant + 1, 0 - 2 * MiB, 4 * MiB}) == errc::out_of_bounds);

  simulated_channel machine;
  const device_memory_resource paged{device_memory_pool{0, shareable_pages()}};
  machine.send_from(paged, KiB);
  machine.receive();
  machine.send_from(paged, KiB);
  intercepted second{machine.receiver};
  second.message.block.size = GiB;
  second.deliver(machine.sender);
  CHECK(failure_of([&] { machine.receive(); }) == errc::malformed_message);
  CHECK(machine.all_come_back());
}

TEST_CASE("every cut-off message is refused as short") {
  const buffer_message message = sample_message();
  CHECK(decode_buffer(bytes_of(message), 3).message.block.size == 512);
  for (std::size_t size = 0; size < sizeof message; ++size) {
    CHECK(failure_of([&] { decode_buffer(bytes_of(message).substr(0, size), 3); }) == errc::short_message);
  }
}

TEST_CASE("a socket is private, needs no CUDA, and goes with its listener") {
  const temporary_folder folder;
  const std::string path = folder / "socket";
  const int inheritable = count_descriptors().inheritable;
  {
    const mode_t mask = ::umask(0);
    const ipc::listener listener{path};
    ::umask(mask);
    CHECK(mode_of(path) == 0600);
    CHECK(failure_of([&] { return listener.accept(1ms); }) == errc::timed_out);
    const ipc::channel connected = ipc::connect(path);
    CHECK(wait_for(listener.fd(), POLLIN, deadline{0ms}));
    const ipc::channel accepted = listener.accept(0ms);
    CHECK(count_descriptors().inheritable == inheritable);
  }
  CHECK_FALSE(std::filesystem::exists(path));
  CHECK(failure_of([&] { ipc::connect(path, 10ms); }) == errc::timed_out);
}

TEST_CASE("connect waits for a listener that replaces a stale socket") {
  const temporary_folder folder;
  const std::string path = folder / "socket";
  leave_stale_socket(path);
  std::thread client{[&] { ipc::connect(path, patience); }};
  std::this_thread::sleep_for(20ms);
  const ipc::listener listener{path};
  CHECK(listener.accept(patience).fd() >= 0);
  client.join();
}

TEST_CASE("a live socket or another kind of file is never replaced") {
  const temporary_folder folder;
  const ipc::listener live{folder / "live"};
  const unique_fd not_yet_listening = make_socket();
  REQUIRE(socket_address{folder / "bound"}.bind(not_yet_listening.get()) == 0);
  std::ofstream{folder / "file"} << "precious";
  std::filesystem::create_directory(folder / "folder");
  leave_stale_socket(folder / "stale");
  std::filesystem::create_symlink(folder / "stale", folder / "link");

  for (const char* name : {"live", "bound", "file", "folder", "link"}) {
    INFO(name);
    CHECK(failure_of([&] { ipc::listener{folder / name}; }) == errc::path_in_use);
    CHECK(std::filesystem::exists(folder / name));
  }
  CHECK(failure_of([&] { return live.accept(0ms); }) == errc::timed_out);
}

TEST_CASE("a listener does not remove the socket that took its place") {
  const temporary_folder folder;
  std::optional<ipc::listener> first{std::in_place, folder / "socket"};
  std::filesystem::remove(folder / "socket");
  const ipc::listener second{folder / "socket"};
  first.reset();
  CHECK(std::filesystem::exists(folder / "socket"));
}

TEST_CASE("each side turns away a user whom it does not trust") {
  const temporary_folder folder;
  const ipc::trust someone_else{{::geteuid() + 1}};
  const ipc::listener listener{folder / "socket", someone_else};
  CHECK(mode_of(folder / "socket") == 0666);
  const ipc::channel turned_away = ipc::connect(folder / "socket");
  CHECK(failure_of([&] { return listener.accept(0ms); }) == errc::untrusted_peer);
  CHECK(hung_up(turned_away.fd()));
  CHECK(failure_of([&] { ipc::connect(folder / "socket", 0ms, someone_else); }) == errc::untrusted_peer);
  CHECK(failure_of([&] { return ipc::channel::adopt(::dup(turned_away.fd()), someone_else); }) ==
        errc::untrusted_peer);
}

TEST_CASE("an unusable path or descriptor is refused") {
  const temporary_folder folder;
  CHECK_THROWS_AS(ipc::listener{""}, std::invalid_argument);
  CHECK_THROWS_AS(ipc::listener{folder / std::string(108, 'x')}, std::invalid_argument);
  CHECK_THROWS_AS(ipc::connect(folder / std::string("a\0b", 3)), std::invalid_argument);
  CHECK(failure_of([&] { ipc::listener{folder / "missing/socket"}; }) == errc::system);
  CHECK_THROWS_AS(ipc::channel::adopt(null_file().get()), std::invalid_argument);
}
