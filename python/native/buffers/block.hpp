// The memory behind a buffer and its views: where it is from, and how it goes back there.
#pragma once

#include <variant>

#include "../frameworks/blocking.hpp"
#include "claims.hpp"
#include "offers.hpp"
#include "pending_frees.hpp"

namespace cupool::python {

struct from_peer {
  ipc::buffer buffer;
  std::shared_ptr<sender_connection> sender;  ///< Null if it came over the program's own channel.
};

/// It goes back only by `release`.
struct block {
  /// The first is for an empty block that is from nowhere. A pool's handle outlives the block.
  std::variant<std::monostate, const pool_access*, from_peer> source;
  memory_kind kind;
  void* data;
  std::size_t size;
  /// The GPU that has the memory. For host memory, the one that was current.
  int device;

  [[nodiscard]] const pool_access* pool() const noexcept {
    const auto* const found = std::get_if<const pool_access*>(&source);
    return found != nullptr ? *found : nullptr;
  }
  [[nodiscard]] const from_peer* peer() const noexcept { return std::get_if<from_peer>(&source); }

  /// Throws if the sender failed before its work on the block ended.
  void check() const {
    if (const from_peer* const received = peer()) received->buffer.check();
  }

  /// Behind the work that is queued on `stream`. If this throws, nothing has changed.
  template <class Blocking>
  void release(const placed_stream& stream, Blocking blocking) {
    const placed_stream::scope on{stream};
    if (const pool_access* const owner = pool()) {
      deallocate_to(*owner, on.get(), data, size, blocking);
    } else if (from_peer* const received = std::get_if<from_peer>(&source)) {
      blocking([&] {
        const bool eager = !is_in_capture(stream);
        if (eager) received->buffer.set_stream(cuda::stream_ref{on.get()});
        received->buffer.release();
        if (eager && received->sender) pending_frees::all().add(pending_frees::peers, size, stream);
        received->sender.reset();
      });
    }
  }

  /// Behind work that the block's own stream need not follow, so that its pool cannot reuse it at once.
  void release_after_all(const work_order& streams) {
    const placed_stream follower = streams.latest(heeded_by::reuse);
    const pool_access* const owner = pool();
    if (owner == nullptr) return release(follower, as_it_is{});
    // Not a free on the follower: the driver joins a stream's pending frees, and then waits for the latest.
    owner->record_use(data, follower.handle());
    release(streams.own, as_it_is{});
    pending_frees::all().add(owner->id(), size, follower);
  }

  /// Lends it, as the work now queued on `stream` leaves it, to whoever claims the ticket. It is not empty.
  [[nodiscard]] ticket make_offer(const placed_stream& stream, interruption interrupted) const {
    require_no_capture(stream, "send a buffer");
    if (const pool_access* const owner = pool()) {
      offer_server& server = offer_server::for_buffers();
      return {server.name, server.offers->add({{*owner, data, size}, event_after(stream), stream.device()})};
    }
    // Only the process that has the memory can lend it, and it cannot wait for a stream of this one.
    const from_peer& received = std::get<from_peer>(source);
    wait_on_host(stream);
    check();
    const std::uint64_t sequence = received.buffer.metadata_as<delivery>().sequence;
    return {received.sender->server, received.sender->ask(question::kind::renew, sequence, interrupted)};
  }
};

/// `kind` and `device` serve where the buffer does not say.
inline block block_of(from_peer received, memory_kind kind, int device) {
  const ipc::buffer& buffer = received.buffer;
  if (buffer.size() != 0) kind = buffer.is_host_accessible() ? memory_kind::pinned : memory_kind::device;
  if (buffer.device() >= 0) device = buffer.device();
  void* const data = buffer.data();
  const std::size_t size = buffer.size();
  return {std::move(received), kind, data, size, device};
}

}  // namespace cupool::python
