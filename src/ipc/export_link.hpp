// The sending side of a link. A link is one direction of a channel: it starts with the first buffer, and
// lasts until the channel is closed and the last buffer has come back.
#pragma once

#include <algorithm>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "board.hpp"
#include "grants.hpp"
#include "link_writer.hpp"
#include "page_grants.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

class export_link final : public reclaimer, public std::enable_shared_from_this<export_link> {
 public:
  /// Needs the context of `stream` current. Without one, no buffer can wait for a stream.
  explicit export_link(std::optional<CUstream> stream,
                       std::pair<unique_fd, unique_fd> ends = make_socket_pair())
      : line_{std::move(ends.first)}, writer_{std::move(ends.second)}, board_{writer_.board_file(), stream} {}

  /// Needs the stream's context current. Without a stream, the buffer is ready at once. `block` is empty for
  /// the null block. A failure leaves no trace but the write that is queued on the stream, and grants.
  void send(int socket, const pool_access& pool, lent_block block, std::optional<CUstream> stream,
            std::string_view metadata, const deadline& until) {
    buffer_message message =
        reserve(pool, block, stream ? std::optional{regular_context_of(*stream)} : std::nullopt, until);
    bool queued = false;
    try {
      if (stream) board_.set_after(*stream, stage::ready, message.slot, message.ticket);
      queued = true;
      for (page_grants next; !(next = pages_to_announce(message.slot)).empty();) {
        const page_batch batch{next};
        when_there_is_room(socket, until, [&] { return announce(socket, message.pool, batch); });
      }
      when_there_is_room(socket, until, [&] { return announce(socket, message, metadata); });
    } catch (...) {
      if (!queued) board_.set(stage::ready, message.slot, message.ticket);
      board_.set(stage::released, message.slot, message.ticket);
      const std::lock_guard lock{mutex_};
      slots_[message.slot].sending = false;
      collect();
      throw;
    }
  }

  /// The block of the buffer that was sent after so many others. Empty unless the receiver still has it.
  lent_block lend_again(std::uint64_t number) {
    const std::lock_guard lock{mutex_};
    const auto found = std::find_if(in_use_.begin(), in_use_.end(), [&](std::uint32_t slot) {
      return slots_[slot].number == number && slots_[slot].block && is_with_receiver(slot);
    });
    return found != in_use_.end() ? slots_[*found].block.again() : lent_block{};
  }

  /// Whether a buffer still waits for work of this process that can end.
  bool has_work_under_way() {
    const std::lock_guard lock{mutex_};
    return !faulted_ && std::any_of(in_use_.begin(), in_use_.end(), [&](std::uint32_t slot) {
      return is_with_receiver(slot) && !board_.has_reached(stage::ready, slot, slots_[slot].ticket);
    });
  }

  std::size_t outstanding() {
    const std::lock_guard lock{mutex_};
    collect();
    return in_use_.size();
  }

  void wait_released(std::size_t at_most, const deadline& until) {
    std::unique_lock lock{mutex_};
    for (backoff wait; in_use_.size() > at_most && (collect(), in_use_.size() > at_most);) {
      if (until.passed()) {
        throw error{errc::timed_out, std::to_string(in_use_.size()) + " buffers have not come back in time"};
      }
      lock.unlock();
      wait.pause();
      lock.lock();
    }
    if (loss_ == errc::peer_lost) throw error{errc::peer_lost, "the peer died while it held buffers"};
    if (loss_) throw error{errc::peer_closed, "the peer went away without receiving every buffer"};
  }

  /// The channel is closed; buffers that are under way stay lent.
  void close() noexcept {
    const std::lock_guard lock{mutex_};
    closing_ = true;
    writer_.close();
    collect();
  }

  bool reclaim(occasion why) noexcept override {
    if (why == occasion::released_pages) return recall_pages();
    const bool urgent = why == occasion::exhaustion_or_trim;
    grant_table::ended ended;
    // A sender holds the mutex while the driver exports, which must not hold up another thread's miss.
    const auto lock = urgent ? std::unique_lock{mutex_} : std::unique_lock{mutex_, std::try_to_lock};
    if (!lock || !has_had_loans_) return false;
    collect();
    if (!quiet_) grants_.recall(line_, urgent ? urgency::now : urgency::miss, ended);
    if (!urgent || over_) return false;
    return grants_.awaits_answer() || quiet_ ||
           std::any_of(in_use_.begin(), in_use_.end(), [&](std::uint32_t slot) {
             return board_.has_reached(stage::dropped, slot, slots_[slot].ticket);
           });
  }

  /// The background thread.
  void serve() noexcept {
    for (deadline next{tick};;) {
      if (wait_for(line_.fd(), POLLIN, next) && !listen()) break;
      if (!next.passed()) continue;
      next = deadline{tick};
      look_around();
    }
    await_death();
    while (!finish()) {
      std::this_thread::sleep_for(tick);
      look_around();
    }
  }

 private:
  using urgency = grant_table::urgency;
  using pool_shares = std::map<std::uint64_t, pool_access>;

  struct slot_state {
    std::uint32_t ticket = 0;
    bool sending = false;                   ///< A call to `send` still owns the slot.
    std::optional<std::uint64_t> sequence;  ///< Once the message is out.
    context_ref context;                    ///< The sending stream's regular one.
    lent_block block;
    grant* within = nullptr;
    page_grants pages{};
    std::uint64_t number = 0;  ///< Among the buffers, once its message is out.
  };

  /// Says whether an answer is due.
  bool recall_pages() noexcept {
    const std::lock_guard lock{mutex_};
    if (quiet_) return false;
    collect();
    page_grants_.recall(line_);
    return page_grants_.awaits_answer();
  }

  /// Moves `block` into a slot, and returns all of its message that does not depend on earlier messages.
  buffer_message reserve(const pool_access& pool, lent_block& block, std::optional<context_ref> context,
                         const deadline& until) {
    std::unique_lock lock{mutex_};
    for (backoff wait; !closing_ && !find_free_slot();) {
      if (until.passed()) {
        throw error{errc::timed_out, "a channel can have only " + std::to_string(slot_count) +
                                         " buffers out at once, and none came back in time"};
      }
      lock.unlock();
      wait.pause();
      lock.lock();
    }
    if (closing_) throw_peer_closed();

    if (block) grants_.introduce(pool, weak_from_this());
    const bool in_segment = block && block.pages().empty();
    grant* within = in_segment ? grants_.find(pool, block) : nullptr;
    if (in_segment && within == nullptr) within = &grants_.open(pool, block);
    page_grants pages = page_grants_.open(block.pages());
    if (!pages.empty()) lenders_.try_emplace(pool.id(), pool);
    buffer_message message{};
    message.header.type = pages.empty() ? message_type::buffer : message_type::paged_buffer;
    message.pool = in_segment ? within->pool->record : describe(pool, handle_kind::descriptor);
    message.block =
        in_segment ? block.within(within->whole) : make_paged_block(message.pool.id, block.span());
    message.grant = in_segment ? within->id : 0;
    message.slot = free_.back();
    message.ticket = slots_[message.slot].ticket + 1;

    if (in_segment) within->add_loan();
    has_had_loans_ = has_had_loans_ || block.has_loan();
    slots_[message.slot] = {message.ticket,   true,   std::nullopt,    context.value_or(context_ref{}),
                            std::move(block), within, std::move(pages)};
    free_.pop_back();
    in_use_.push_back(message.slot);
    // Under the lock, or `look_around` would take the missing context for one that has failed.
    if (!context) board_.set(stage::ready, message.slot, message.ticket);
    return message;
  }

  /// Doubles the part of the board in use when that is over half full, which keeps collecting cheap.
  bool find_free_slot() {
    if (!free_.empty()) return true;
    collect();
    const std::size_t before = slots_.size();
    if (free_.size() > before / 2) return true;
    const std::size_t after = std::clamp<std::size_t>(2 * before, 64, slot_count);
    free_.reserve(after);
    in_use_.reserve(after);
    slots_.resize(after);
    for (std::size_t slot = after; slot-- > before;) free_.push_back(static_cast<std::uint32_t>(slot));
    return !free_.empty();
  }

  page_grants pages_to_announce(std::uint32_t slot) {
    const std::lock_guard lock{mutex_};
    return page_grant_table::unannounced(slots_[slot].pages);
  }

  // These two give false if the socket is full.

  bool announce(int socket, const pool_record& pool, const page_batch& batch) {
    const std::lock_guard lock{mutex_};
    if (closing_) throw_peer_closed();
    return page_grants_.announce(batch, [&](std::string_view records, const attachments& attached) {
      return writer_.write(socket, pages_message{make_header(message_type::pages, 0), 0, pool}, records,
                           attached);
    });
  }

  bool announce(int socket, buffer_message message, std::string_view metadata) {
    const std::lock_guard lock{mutex_};
    if (closing_) throw_peer_closed();
    slot_state& slot = slots_[message.slot];
    attachments attached;
    if (slot.within != nullptr && !slot.within->announced) {
      message.header.flags = opens_grant;
      attached.add(slot.within->pool->descriptor.get());
    }
    if (!writer_.write(socket, message, metadata, attached)) return false;
    if (slot.within != nullptr) slot.within->announced = true;
    slot.sequence = writer_.sent() - 1;
    slot.number = buffers_sent_++;
    slot.sending = false;
    return true;
  }

  /// Ends the loans that are over. A slot also waits for the sender's own write, which would undo a later
  /// one.
  void collect() noexcept {
    const auto is_over = [&](std::uint32_t number) {
      slot_state& slot = slots_[number];
      if (slot.sending || !board_.has_reached(stage::released, number, slot.ticket)) return false;
      if (!faulted_ && !board_.has_reached(stage::ready, number, slot.ticket)) return false;
      const lent_block ended = std::move(slot.block);
      if (slot.within != nullptr) --slot.within->loans;
      slot.pages.clear();
      free_.push_back(number);
      return true;
    };
    in_use_.erase(std::remove_if(in_use_.begin(), in_use_.end(), is_over), in_use_.end());
    if (!closing_ || !in_use_.empty() || quiet_) return;
    line_.say(message_type::closed, writer_.sent(), deadline{std::chrono::milliseconds{0}});
    fall_silent();
  }

  /// Makes the receiver stop waiting for this side, and hang up once it has unmapped everything.
  void fall_silent() noexcept {
    closing_ = true;
    writer_.close();
    if (!std::exchange(quiet_, true)) ::shutdown(line_.fd(), SHUT_WR);
  }

  bool is_with_receiver(std::uint32_t slot) const noexcept {
    return slots_[slot].sequence && !board_.has_reached(stage::released, slot, slots_[slot].ticket);
  }

  /// Takes back the buffers from `sequence` on.
  void write_off(std::uint64_t sequence, errc reason) noexcept {
    closing_ = true;
    for (const std::uint32_t slot : in_use_) {
      if (!is_with_receiver(slot) || *slots_[slot].sequence < sequence) continue;
      board_.set(stage::released, slot, slots_[slot].ticket);
      if (!board_.has_reached(stage::dropped, slot, slots_[slot].ticket)) loss_ = reason;
    }
    collect();
  }

  /// Handles one control message. False once the receiver has hung up.
  bool listen() noexcept {
    const background::driver_turn turn;
    grant_table::ended ended;
    packet received;
    const std::lock_guard lock{mutex_};
    try {
      const transfer result = try_receive(line_.fd(), received);
      if (result != transfer::done) return result == transfer::would_block;
      const control_message message = decode_control(received.bytes(), received.fd_count);
      if (message.header.type == message_type::attached) {
        attached_ = true;
        process_ = std::move(received.fds[0]);
      } else if (message.header.type == message_type::closed) {
        write_off(message.value, errc::peer_closed);
      } else {
        expect(message.header.type == message_type::unmapped, "it is meant for a receiver");
        message.value >= first_page_grant ? page_grants_.confirm_unmapped()
                                          : grants_.confirm_unmapped(message.value, ended);
      }
    } catch (const std::exception&) {
      fall_silent();  // What the receiver holds stays lent until it releases it or goes.
    }
    return true;
  }

  /// A fault in the sender's GPU work would leave the receiver's streams waiting for ever.
  void look_around() noexcept {
    const background::driver_turn turn;
    grant_table::ended ended;
    std::vector<context_ref> awaited;
    pool_shares unused;
    std::unique_lock lock{mutex_};
    collect();
    if (!quiet_) grants_.recall(line_, urgency::timer, ended);
    if (!quiet_) page_grants_.recall(line_);
    unused = take_unused_lenders();
    for (const std::uint32_t slot : in_use_) {
      const context_ref& context = slots_[slot].context;
      if (board_.has_reached(stage::ready, slot, slots_[slot].ticket)) continue;
      const auto same = [&](const context_ref& other) { return other.id == context.id; };
      if (std::none_of(awaited.begin(), awaited.end(), same)) awaited.push_back(context);
    }
    lock.unlock();
    if (std::all_of(awaited.begin(), awaited.end(), is_healthy)) return;
    lock.lock();
    faulted_ = true;
    fall_silent();
  }

  pool_shares take_unused_lenders() noexcept {
    pool_shares unused;
    unused.swap(lenders_);
    for (const std::uint32_t slot : in_use_) {
      if (slots_[slot].block) lenders_.insert(unused.extract(slots_[slot].block.pool().id()));
    }
    return unused;
  }

  /// A dying process may close its sockets before the driver stops its kernels. So its buffers stay lent
  /// until its pidfd says that it is gone, or for a grace period if it has none, or has only called exec.
  void await_death() noexcept {
    std::unique_lock lock{mutex_};
    fall_silent();
    const bool has_buffers =
        std::any_of(in_use_.begin(), in_use_.end(), [&](std::uint32_t s) { return is_with_receiver(s); });
    lock.unlock();
    if (attached_ && has_buffers)
      wait_for(process_.get(), POLLIN, deadline{std::chrono::seconds{process_ ? 10 : 2}});
    process_.reset();
  }

  bool finish() noexcept {
    const background::driver_turn turn;
    {
      pool_shares unused;
      grant_table::ended ended;
      const std::lock_guard lock{mutex_};
      write_off(0, attached_ ? errc::peer_lost : errc::peer_closed);
      if (!in_use_.empty()) return false;
      grants_.end_all(ended);
      unused = take_unused_lenders();
      over_ = true;
    }
    board::dispose_of_retired();
    return true;
  }

  lifeline line_;
  link_writer writer_;  ///< Guarded by the mutex.
  board board_;

  // The background thread's own.
  bool attached_ = false;
  unique_fd process_;

  /// Guards all below. Taken before a pool's locks, and never held while waiting.
  std::mutex mutex_;

  grant_table grants_;
  page_grant_table page_grants_;
  /// The pools whose pages are lent. Otherwise the end of a loan could end its pool under the lock.
  pool_shares lenders_;
  std::vector<slot_state> slots_;
  std::vector<std::uint32_t> free_, in_use_;
  std::uint64_t buffers_sent_ = 0;
  std::optional<errc> loss_;
  bool closing_ = false;  ///< Nothing more is sent.
  bool quiet_ = false;    ///< The lifeline is shut in this direction.
  bool faulted_ = false;  ///< The sender's queued writes will never happen.
  bool over_ = false;
  bool has_had_loans_ = false;  ///< If not, it keeps nothing from any pool.
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
