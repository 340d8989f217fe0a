// The receiving side of a link. It outlives its channel for as long as a buffer, or work on one, does.
#pragma once

#include <unistd.h>

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "background.hpp"
#include "board.hpp"
#include "imports.hpp"
#include "page_imports.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

[[noreturn]] inline void throw_sender_lost() {
  throw error{errc::peer_lost, "the sender died, or its GPU work failed, while a buffer was under way"};
}

/// A buffer's place on the board.
struct claim {
  std::uint32_t slot = 0;
  std::uint32_t ticket = 0;
};

class import_link {
 public:
  /// Needs the context of `stream` current. Without one, no stream can wait for a buffer or release it.
  import_link(unique_fd line, const unique_fd& board_file, std::optional<CUstream> stream)
      : line_{require_socket(std::move(line))},
        board_{board_file.get(), stream},
        lost_{hung_up(line_.fd())} {}

  static void start(const std::shared_ptr<import_link>& link) {
    attachments attached;
    const unique_fd self{static_cast<int>(::syscall(pidfd_open_call, ::getpid(), 0))};
    if (self) attached.add(self.get());
    // While the user has too many descriptors under way, the sender must do without this one.
    if (!link->line_.say(message_type::attached, 0, deadline{std::chrono::milliseconds{0}}, attached) &&
        !link->line_.say(message_type::attached, 0, deadline{patience}))
      link->hang_up_reading();

    link->watchdog_ = background::thread([raw = link.get()] { raw->watch(); });
    try {
      background::start(link);
    } catch (...) {
      link->hang_up_reading();
      link->watchdog_.join();
      throw;
    }
  }

  // A refusal by one of these two leaves the link unusable.

  void admit(const decoded_pages& arrived, unique_fd* descriptors) {
    const std::lock_guard grants_lock{grants_mutex_};
    {
      const std::lock_guard lock{slots_mutex_};
      if (lost_ && closed_) throw_sender_lost();
      expect(arrived.message.sequence == received_, "it is out of sequence");
      ++received_;
    }
    pages_.add(arrived, descriptors);
  }

  /// Takes on the duty to release the message's slot.
  claim admit(const buffer_message& message, unique_fd pool_descriptor) {
    const std::lock_guard grants_lock{grants_mutex_};
    check_place(message);
    if (is_on_pages(message)) {
      pages_.begin_use(message);
    } else if (pool_descriptor) {
      expect(grants_.count(message.grant) == 0, "it opens a grant twice");
      grants_[message.grant] = {message.pool, std::move(pool_descriptor), nullptr};
    } else if (message.grant != 0) {
      const auto found = grants_.find(message.grant);
      expect(found != grants_.end(), "its grant is not open");
      expect(bytes_of(found->second.pool) == bytes_of(message.pool), "its grant is for another pool");
    }
    return take_place(message);
  }

  /// Of an admitted buffer on pages, whose memory is on `owner`. A failure is tried again next time.
  void* map_pages(claim place, int owner) {
    const std::lock_guard lock{grants_mutex_};
    void* const data = pages_.map(place.slot);
    pages_.enable_access_from(place.slot, owner, owner);
    return data;
  }

  void open_pages_to(int device, claim place, int owner) {
    require_driver_usable();
    const std::lock_guard lock{grants_mutex_};
    pages_.enable_access_from(place.slot, device, owner);
  }

  /// Maps the segment of an admitted message, unless an earlier one did. A failure is tried again next time.
  std::shared_ptr<const segment_import> map(const buffer_message& message) {
    const std::lock_guard lock{grants_mutex_};
    const auto found = grants_.find(message.grant);
    expect(found != grants_.end(), "its grant has ended");
    open_grant& grant = found->second;
    if (grant.segment) return grant.segment;
    try {
      auto pool = std::make_shared<const pool_import>(grant.pool, grant.descriptor.get());
      grant.segment = std::make_shared<const segment_import>(std::move(pool), message.block);
    } catch (const cuda_error&) {
      if (hung_up(line_.fd())) throw_sender_lost();
      throw;
    }
    grant.descriptor.reset();
    return grant.segment;
  }

  void wait_on(CUstream stream, claim place) const {
    board_.wait_on(stream, stage::ready, place.slot, place.ticket);
  }

  void release_after(CUstream stream, claim place) const {
    board_.set(stage::dropped, place.slot, place.ticket);
    board_.set_after(stream, stage::released, place.slot, place.ticket);
  }

  void release_now(claim place) const noexcept { board_.set(stage::released, place.slot, place.ticket); }

  /// Whether the wait for the sender was ended by the watchdog.
  bool was_cut_short(claim place) {
    const std::lock_guard lock{slots_mutex_};
    return slots_[place.slot].cut_short;
  }

  /// Nothing more will be admitted.
  void close() noexcept {
    std::unique_lock lock{slots_mutex_};
    if (std::exchange(closed_, true)) return;
    const std::uint64_t received = received_;
    lock.unlock();
    line_.say(message_type::closed, received, deadline{patience});
  }

  /// The background thread.
  void serve() noexcept {
    while (wait_for(line_.fd(), POLLIN, deadline{forever}) && listen()) continue;
    hang_up_reading();
    watchdog_.join();
    for (; is_needed(); std::this_thread::sleep_for(tick)) unmap_idle_pages();
    unmap_idle_pages();

    const background::driver_turn turn;
    {
      const std::lock_guard lock{grants_mutex_};
      grants_.clear();
    }
    ::shutdown(line_.fd(), SHUT_RDWR);
    board::dispose_of_retired();
  }

 private:
  static constexpr std::chrono::seconds patience{1};
  static constexpr long pidfd_open_call = 434;  // On x86-64 and Arm alike; older headers lack the name.

  struct slot_state {
    std::uint32_t ticket = 0;
    bool used = false;
    bool cut_short = false;
  };

  struct open_grant {
    pool_record pool;
    unique_fd descriptor;  ///< Until the segment is mapped.
    std::shared_ptr<const segment_import> segment;
  };

  static unique_fd require_socket(unique_fd line) {
    if (is_packet_socket(line.get())) return line;
    throw error{errc::missing_descriptor, "the peer's lifeline is not a Unix packet socket"};
  }

  /// Wakes the watchdog, but does not tell the sender that this side has let go.
  void hang_up_reading() const noexcept { ::shutdown(line_.fd(), SHUT_RD); }

  bool is_in_use(std::uint32_t slot) const noexcept {
    return slots_[slot].used && !board_.has_reached(stage::released, slot, slots_[slot].ticket);
  }

  void check_place(const buffer_message& message) {
    const std::lock_guard lock{slots_mutex_};
    require_receivable(message);
    expect(message.sequence == received_, "it is out of sequence");
    if (slots_.size() <= message.slot) slots_.resize(message.slot + 1);
    expect(!is_in_use(message.slot) && !board_.has_reached(stage::released, message.slot, message.ticket),
           "its slot is in use");
  }

  /// The watchdog may have run since `check_place`, and would not have seen this slot.
  claim take_place(const buffer_message& message) {
    const std::lock_guard lock{slots_mutex_};
    require_receivable(message);
    slots_[message.slot] = {message.ticket, true, false};
    ++received_;
    return {message.slot, message.ticket};
  }

  /// The memory outlives the sender, so what it had finished can still be received.
  void require_receivable(const buffer_message& message) const {
    if (lost_ && (closed_ || !board_.has_reached(stage::ready, message.slot, message.ticket)))
      throw_sender_lost();
  }

  /// One buffer that is held must not keep all pages of a sender who has gone.
  void unmap_idle_pages() noexcept {
    if (const std::lock_guard lock{slots_mutex_}; !closed_) return;
    const background::driver_turn turn;
    const std::lock_guard lock{grants_mutex_};
    pages_.end_all_grants();
  }

  bool is_needed() noexcept {
    const std::lock_guard lock{slots_mutex_};
    if (!closed_) return true;
    for (std::uint32_t slot = 0; slot < slots_.size(); ++slot) {
      if (is_in_use(slot)) return true;
    }
    return false;
  }

  /// Lets the streams go that wait for a sender who is gone. It has a thread of its own and makes no driver
  /// call: any such call can block behind a thread that is waiting for one of those very streams.
  void watch() noexcept {
    wait_for(line_.fd(), POLLRDHUP, deadline{forever});
    const std::lock_guard lock{slots_mutex_};
    lost_ = true;
    for (std::uint32_t slot = 0; slot < slots_.size(); ++slot) {
      if (!slots_[slot].used || board_.has_reached(stage::ready, slot, slots_[slot].ticket)) continue;
      slots_[slot].cut_short = true;
      board_.set(stage::ready, slot, slots_[slot].ticket);
    }
  }

  /// Handles one control message. False once the sender has finished, hung up or broken the protocol.
  bool listen() noexcept try {
    packet received;
    const transfer result = try_receive(line_.fd(), received);
    if (result != transfer::done) return result == transfer::would_block;
    const control_message message = decode_control(received.bytes(), received.fd_count);
    if (message.header.type == message_type::closed) {
      close();
      return false;
    }
    expect(message.header.type == message_type::unmap, "it is meant for a sender");
    {
      // The grant is unknown if the message that opened it was never received.
      const background::driver_turn turn;
      const std::lock_guard lock{grants_mutex_};
      if (message.value >= first_page_grant) pages_.end_grant(message.value);
      grants_.erase(message.value);
    }
    line_.say(message_type::unmapped, message.value, deadline{forever});
    return true;
  } catch (const std::exception&) {
    return false;
  }

  lifeline line_;
  board board_;
  std::thread watchdog_;

  std::mutex grants_mutex_;  ///< Held during driver calls.
  std::map<std::uint64_t, open_grant> grants_;
  page_imports pages_{board_};

  std::mutex slots_mutex_;  ///< Taken second, and never held during a driver call or a wait.
  std::vector<slot_state> slots_;
  std::uint64_t received_ = 0;
  bool lost_;  ///< The sender will set no more words.
  bool closed_ = false;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
