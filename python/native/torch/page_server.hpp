// Gives other processes the descriptors of the pages under shared tensors.
//
// PyTorch sends only bytes, and taking a descriptor from another process needs the right to trace it. So the
// receiver asks for each over a socket. PyTorch keeps a tensor alive while any process has it, and a live
// block's pages stay where they are, so an address is enough to name a page and the server keeps no state.
#pragma once

#include <functional>
#include <src/backing/page_map.hpp>
#include <src/driver/page_sharing.hpp>

#include "../buffers/local_sockets.hpp"

namespace cupool::python {

/// All that a receiver needs to reach a server. Only those who were sent a tensor know the secrets.
struct server_key {
  using secret = std::array<std::uint64_t, 2>;

  std::uint64_t name;
  secret of_receiver, of_server;

  [[nodiscard]] abstract_address address() const { return {"pages", name}; }
};

struct page_question {
  server_key::secret proof;
  std::int64_t device;
  std::uint64_t address;
};

/// It has a descriptor, unless the size is zero.
struct page_answer {
  server_key::secret proof;
  std::uint64_t size;
};

/// Each connection has one question, so a receiver that is stopped holds up the others only briefly.
class page_server {
 public:
  using page_finder = std::function<detail::shared_page(int device, std::uintptr_t base)>;

  explicit page_server(page_finder find) : find_{std::move(find)} {
    key_.address().listen(socket_.get());
    thread_ = sockets::background::thread([this] { serve(); });
  }
  page_server(const page_server&) = delete;
  page_server& operator=(const page_server&) = delete;
  ~page_server() {
    stopping_ = true;
    ::shutdown(socket_.get(), SHUT_RDWR);
    thread_.join();
  }

  [[nodiscard]] const server_key& key() const noexcept { return key_; }

 private:
  static constexpr std::chrono::milliseconds patience{1000};

  void serve() noexcept {
    pthread_setname_np(pthread_self(), "cupool-pages");
    while (!stopping_) {
      try {
        if (const detail::unique_fd peer = accept_next(socket_.get())) answer(peer.get());
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the receiver asks again.
      }
    }
  }

  void answer(int peer) const {
    page_question question{};
    if (!receive(peer, sockets::deadline{patience}, question) || question.proof != key_.of_receiver) return;
    page_answer reply{key_.of_server, 0};
    detail::unique_fd descriptor;
    sockets::attachments attached;
    {
      const sockets::background::driver_turn turn;
      if (const detail::shared_page found = find_(static_cast<int>(question.device), question.address)) {
        const detail::relaxed_capture relaxed;
        descriptor = detail::export_page(found->handle);
        attached.add(descriptor.get());
        reply.size = found->size;
      }
    }
    sockets::try_send(peer, bytes_of(reply), {}, attached);
  }

  const page_finder find_;
  const server_key key_ = drawn_at_random<server_key>();
  const detail::unique_fd socket_ = sockets::make_socket();
  const sockets::background::kept_from_children kept_{socket_.get()};
  std::atomic<bool> stopping_{false};
  std::thread thread_;
};

}  // namespace cupool::python
