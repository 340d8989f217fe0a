// The sending side of questions.hpp. Its threads never need the GIL.
#pragma once

#include <list>
#include <src/ipc/channel_end.hpp>
#include <unordered_map>

#include "../frameworks/blocking.hpp"
#include "questions.hpp"
#include "standing_offers.hpp"
#include "work_order.hpp"

namespace cupool::python {

struct offer {
  sockets::lent_block block;
  detail::unique_event ready;  ///< Null if the work on the block has ended.
  int device = 0;
  const void* renewed_by = nullptr;  ///< It ends with that connection.
};

/// Thread-safe. An offer may be the last to keep its pool, and so never ends under the lock.
class offer_table {
 public:
  standing_offers standing;

  std::uint64_t add(offer added) {
    const std::lock_guard lock{mutex_};
    open_.emplace(++last_, std::move(added));
    return last_;
  }

  [[nodiscard]] bool has(std::uint64_t number) {
    const std::lock_guard lock{mutex_};
    return open_.count(number) != 0;
  }

  auto take(std::uint64_t number) {
    const std::lock_guard lock{mutex_};
    return open_.extract(number);
  }

  void withdraw_renewals(const void* connection) {
    std::unordered_map<std::uint64_t, offer> ended;
    const std::lock_guard lock{mutex_};
    for (auto next = open_.begin(); next != open_.end();) {
      const auto entry = next++;
      if (entry->second.renewed_by == connection) ended.insert(open_.extract(entry));
    }
  }

 private:
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, offer> open_;
  std::uint64_t last_ = 0;
};

/// Serves one receiving process, on a thread of its own, so that none holds up another.
class receiver_connection {
 public:
  receiver_connection(std::shared_ptr<offer_table> offers, detail::unique_fd socket)
      : offers_{std::move(offers)}, socket_{std::move(socket)} {}

  void hang_up() const noexcept { ::shutdown(socket_.get(), SHUT_RDWR); }

  void serve() noexcept {
    question asked{};
    detail::unique_fd channel;
    if (receive(socket_.get(), sockets::deadline{ipc::forever}, asked, &channel) &&
        asked.what == question::kind::open && sockets::is_packet_socket(channel.get())) {
      {
        const std::lock_guard lock{channel_mutex_};
        channel_.emplace(std::move(channel));
      }
      std::array watched{pollfd{socket_.get(), POLLIN, 0}};
      do {
        await_any(watched, asked.what, std::chrono::hours{1});
      } while (receive(socket_.get(), sockets::deadline{ipc::forever}, asked) && reply_to(asked));
    }
    const sockets::background::driver_turn turn;
    offers_->withdraw_renewals(this);
    offers_.reset();
    relays_.reset();
    const std::lock_guard lock{channel_mutex_};
    channel_.reset();
  }

  /// Whether a claimed buffer has not arrived yet, or still waits for this process's GPU work.
  [[nodiscard]] bool has_work_under_way() {
    const std::lock_guard lock{channel_mutex_};
    if (!channel_) return false;
    if (delivering_) return true;
    sockets::export_link* const link = channel_->existing_outgoing();
    return link != nullptr && link->has_work_under_way();
  }

 private:
  /// False if the receiver has gone.
  bool reply_to(const question& asked) noexcept try {
    delivering_ = asked.what == question::kind::claim;
    if (asked.what == question::kind::arrived) return true;
    const sockets::background::driver_turn turn;
    answer reply{asked.serial, 0, {}};
    try {
      if (asked.what == question::kind::claim) return deliver(asked), true;
      if (asked.what == question::kind::view) return show(asked), true;
      reply.value = evaluate(asked);
    } catch (const std::exception& failure) {
      std::string_view{failure.what()}.copy(reply.refusal.data(), reply.refusal.size() - 1);
    }
    delivering_ = false;
    return sockets::try_send(socket_.get(), bytes_of(reply)) == sockets::transfer::done;
  } catch (const std::exception&) {
    return false;
  }

  std::uint64_t evaluate(const question& asked) {
    if (asked.what == question::kind::is_open) return offers_->has(asked.subject) ? 1 : 0;
    if (asked.what == question::kind::withdraw) return offers_->take(asked.subject), 0;
    sockets::expect(asked.what == question::kind::renew, "it asks nothing known");
    sockets::export_link* const link = channel_->existing_outgoing();
    sockets::lent_block block = link != nullptr ? link->lend_again(asked.subject) : sockets::lent_block{};
    if (!block) throw std::runtime_error{"the buffer has been released"};
    const int device = block.pool().settings().device;
    return offers_->add({std::move(block), nullptr, device, this});
  }

  /// The buffer's own stream may be gone by now, or capturing, or far ahead. So a relay stream stands in.
  void deliver(const question& asked) {
    const auto taken = offers_->take(asked.subject);
    if (taken.empty()) {
      throw std::runtime_error{
          "it has been received already, or was taken back because nothing could receive it any more"};
    }
    offer& claimed = taken.mapped();
    detail::service_context& service = service_on(*relays_, claimed.device);
    const detail::context_scope scope{service.context()};
    CUstream relay = service.stream();
    if (claimed.ready && detail::query_event(claimed.ready.get()) != CUDA_SUCCESS)
      detail::make_wait(relay, claimed.ready.get());
    send(asked, std::move(claimed.block), relay);
  }

  void show(const question& asked) {
    sockets::lent_block block = offers_->standing.find(asked.subject);
    const detail::context_scope scope{block.pool().service().context()};
    send(asked, std::move(block), std::nullopt);
  }

  void send(const question& asked, sockets::lent_block block, std::optional<CUstream> after) {
    const pool_access pool = block.pool();
    channel_->ensure_outgoing(after).send(channel_->socket.get(), pool, std::move(block), after,
                                          bytes_of(delivery{asked.serial, sent_}),
                                          sockets::deadline{patience});
    ++sent_;
  }

  /// A receiver with few descriptors takes a large block's pages a few at a time.
  static constexpr std::chrono::seconds patience{10};

  std::shared_ptr<offer_table> offers_;
  const detail::unique_fd socket_;
  const sockets::background::kept_from_children kept_{socket_.get()};
  std::uint64_t sent_ = 0;
  std::optional<device_services> relays_{std::in_place};
  std::atomic<bool> delivering_{false};

  std::mutex channel_mutex_;  ///< Guards only its start and end.
  std::optional<sockets::channel_end> channel_;
};

/// It serves the processes of the same user, and the superuser's.
class offer_server {
 public:
  const std::uint64_t name = drawn_at_random<std::uint64_t>();
  const std::shared_ptr<offer_table> offers = std::make_shared<offer_table>();

  /// Null until `for_buffers` has been called.
  static inline std::atomic<offer_server*> running{nullptr};

  static std::shared_ptr<offer_server> start() {
    detail::load_sharing();
    auto made = std::make_shared<offer_server>();
    address_of_server(made->name).listen(made->socket_.get());
    sockets::background::start(made);
    return made;
  }

  /// The one for all buffers of the process. It never stops.
  static offer_server& for_buffers() {
    static offer_server* const only = running = start().get();
    return *only;
  }

  /// Its threads end soon afterwards.
  void stop() noexcept {
    const std::lock_guard lock{mutex_};
    stopping_ = true;
    ::shutdown(socket_.get(), SHUT_RDWR);
    for (const auto& known : connections_) {
      if (const auto connection = known.lock()) connection->hang_up();
    }
  }

  [[nodiscard]] bool has_work_under_way() {
    const std::lock_guard lock{mutex_};
    return std::any_of(connections_.begin(), connections_.end(), [](const auto& known) {
      const auto connection = known.lock();
      return connection && connection->has_work_under_way();
    });
  }

  void serve() noexcept {
    while (!stopping_) {
      try {
        if (detail::unique_fd peer = accept_next(socket_.get())) admit(std::move(peer));
      } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the receiver sees the hang-up.
      }
    }
  }

 private:
  void admit(detail::unique_fd peer) {
    sockets::check_peer(peer.get(), {::geteuid(), 0});
    const auto connection = std::make_shared<receiver_connection>(offers, std::move(peer));
    const std::lock_guard lock{mutex_};
    if (stopping_) return;
    connections_.remove_if([](const auto& known) { return known.expired(); });
    connections_.push_back(connection);
    sockets::background::start(connection);
  }

  const detail::unique_fd socket_ = sockets::make_socket();
  const sockets::background::kept_from_children kept_{socket_.get()};
  std::mutex mutex_;
  std::list<std::weak_ptr<receiver_connection>> connections_;
  std::atomic<bool> stopping_{false};
};

}  // namespace cupool::python
