// The receiving side of questions.hpp.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <src/ipc/channel_end.hpp>

#include "questions.hpp"
#include "viewed_pages.hpp"

namespace cupool::python {

/// Called every so often during a wait. It ends the wait by throwing.
using interruption = const std::function<void()>&;

/// To one process that has made offers. Thread-safe. It lasts until that process has ended and its buffers
/// are released.
class sender_connection {
 public:
  const std::uint64_t server;

  /// The server runs as this process's user, or as `user`.
  static std::shared_ptr<sender_connection> to(std::uint64_t server, uid_t user = ::geteuid()) {
    detail::load_sharing();
    const std::lock_guard lock{known().mutex};
    if (const auto found = known().all.find(server); found != known().all.end()) return found->second;
    auto made = std::make_shared<sender_connection>(server, user);
    sockets::background::start(made);
    return known().all[server] = std::move(made);
  }

  sender_connection(std::uint64_t name, uid_t user) : server{name} {
    for (const sockets::deadline until{patience};; std::this_thread::sleep_for(sockets::tick)) {
      const int failure = address_of_server(server).connect(socket_.get());
      if (failure == 0) break;
      if (failure == ECONNREFUSED) throw_sender_ended();
      if (failure != EAGAIN || until.passed()) sockets::throw_errno("reach the sender of a buffer", failure);
    }
    sockets::check_peer(socket_.get(), {::geteuid(), user});
    auto [ours, theirs] = ipc::channel_pair();
    sockets::attachments attached;
    attached.add(theirs.fd());
    send({question::kind::open, 0, 0}, attached);
    channel_ = std::move(ours);
  }

  /// The buffer is on the legacy stream of the current context.
  ipc::buffer claim(std::uint64_t offer, interruption check) {
    return await_delivery(question::kind::claim, offer, check,
                          [&] {
                            std::optional<ipc::buffer> arrived = next_buffer();
                            if (!arrived || arrived->metadata_as<delivery>().serial != serial_)
                              return std::optional<ipc::buffer>{};
                            confirm_arrival();
                            return arrived;
                          })
        .value();
  }

  /// The same for a standing offer. Needs a context.
  std::shared_ptr<viewed_pages> view(std::uint64_t offer, interruption check) {
    return await_delivery(question::kind::view, offer, check, [&] { return next_view(); });
  }

  /// Any other question.
  std::uint64_t ask(question::kind what, std::uint64_t subject, interruption check) {
    const std::unique_lock lock = take_turn(check);
    send({what, ++serial_, subject});
    for (const sockets::deadline until{patience}; !until.passed(); check()) {
      if (!sockets::wait_for(socket_.get(), POLLIN, sockets::deadline{slice})) continue;
      if (const std::optional<std::uint64_t> value = read_answer()) return *value;
    }
    throw ipc::error{ipc::errc::timed_out, "the process that has the buffer's memory does not answer"};
  }

  /// The background thread. An open channel would keep a dead sender's memory mapped.
  void serve() noexcept {
    sockets::wait_for(socket_.get(), POLLRDHUP, sockets::deadline{ipc::forever});
    forget();
  }

 private:
  static constexpr std::chrono::milliseconds slice{100};
  static constexpr std::chrono::seconds patience{10};

  struct table {
    std::mutex mutex;
    std::map<std::uint64_t, std::shared_ptr<sender_connection>> all;
  };

  static table& known() {
    static auto* const only = new table;
    return *only;
  }

  [[noreturn]] static void throw_sender_ended() {
    throw ipc::error{ipc::errc::peer_lost,
                     "cannot receive a buffer: the process that has its memory has ended, or is on another "
                     "machine or in another network namespace; keep it running until the buffer is received"};
  }

  std::unique_lock<std::timed_mutex> take_turn(interruption check) {
    detail::require_driver_usable();
    std::unique_lock lock{mutex_, std::try_to_lock};
    while (!lock && !lock.try_lock_until(std::chrono::system_clock::now() + slice)) check();
    return lock;
  }

  void send(const question& asked, const sockets::attachments& attached = {}) const {
    sockets::transfer result = sockets::transfer::would_block;
    // Descriptors are refused while the user's processes have too many under way.
    for (const sockets::deadline until{patience};
         (result = sockets::try_send(socket_.get(), bytes_of(asked), {}, attached)) ==
             sockets::transfer::would_block &&
         attached.count != 0 && !until.passed();)
      std::this_thread::sleep_for(sockets::tick);
    if (result == sockets::transfer::closed) throw_sender_ended();
    if (result != sockets::transfer::done) sockets::throw_errno("ask the sender of a buffer", EAGAIN);
  }

  /// `take` gives what has arrived for this question, or something empty.
  template <class Take>
  std::invoke_result_t<Take> await_delivery(question::kind what, std::uint64_t offer, interruption check,
                                            Take take) {
    const std::unique_lock lock = take_turn(check);
    send({what, ++serial_, offer});
    std::array watched{pollfd{channel_.fd(), POLLIN, 0}, pollfd{socket_.get(), POLLIN, 0}};
    for (;;) {
      if (!await_any(watched, what, slice)) {
        check();
      } else if (watched[0].revents == 0) {
        read_answer();
      } else if (auto arrived = take()) {
        return arrived;
      }
    }
  }

  void confirm_arrival() const {
    sockets::try_send(socket_.get(), bytes_of(question{question::kind::arrived, serial_, 0}));
  }

  /// Empty if only its pages have come so far.
  std::optional<ipc::buffer> next_buffer() try {
    return channel_.receive(cuda::stream_ref{CU_STREAM_LEGACY}, std::chrono::milliseconds{0});
  } catch (const std::exception& failure) {
    const auto* const sharing = dynamic_cast<const ipc::error*>(&failure);
    if (sharing != nullptr && sharing->code() == ipc::errc::timed_out) return std::nullopt;
    confirm_arrival();
    if (sharing != nullptr && sharing->code() == ipc::errc::peer_closed) throw_sender_ended();
    throw;
  }

  std::shared_ptr<viewed_pages> next_view() {
    sockets::channel_end& end = sockets::channel_end::of(channel_);
    sockets::packet packet;
    sockets::decoded_buffer received{};
    std::optional<sockets::claim> place;
    try {
      place = end.try_admit(packet, received, std::nullopt);
    } catch (const std::exception& failure) {
      forget();  // The channel has failed for good, and the next claim must not.
      const auto* const sharing = dynamic_cast<const ipc::error*>(&failure);
      if (sharing != nullptr && sharing->code() == ipc::errc::peer_closed) throw_sender_ended();
      throw;
    }
    if (!place) return nullptr;
    auto pages = std::make_shared<viewed_pages>(end.incoming, *place);
    if (sockets::read_record<delivery>(received.metadata).serial != serial_) return nullptr;
    pages->map(received.message);
    return pages;
  }

  void forget() const {
    const std::lock_guard lock{known().mutex};
    const auto found = known().all.find(server);
    if (found != known().all.end() && found->second.get() == this) known().all.erase(found);
    ::shutdown(socket_.get(), SHUT_RDWR);
  }

  /// Empty if it is for an earlier question. Throws a refusal.
  std::optional<std::uint64_t> read_answer() const {
    answer reply{};
    if (!receive(socket_.get(), sockets::deadline{slice}, reply)) throw_sender_ended();
    if (reply.serial != serial_) return std::nullopt;
    if (reply.refusal.front() == 0) return reply.value;
    reply.refusal.back() = 0;
    throw ipc::error{ipc::errc::peer_closed,
                     std::string{"the sender cannot hand over a buffer: "} + reply.refusal.data()};
  }

  const detail::unique_fd socket_ = sockets::make_socket();
  const sockets::background::kept_from_children kept_{socket_.get()};
  ipc::channel channel_;
  std::timed_mutex mutex_;  ///< One question is open at a time.
  std::uint64_t serial_ = 0;
};

}  // namespace cupool::python
