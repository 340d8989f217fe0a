// A pool's dealings with the order oracle: which fences get tokens, and what a stream is known to follow.
//
// A token costs as much as a call to the driver's pool. So a pool leaves only those that time pays for,
// unless its misses keep finding memory that other streams have not finished with.
#pragma once

#include <algorithm>

#include <cupool/detail/base/process_wide.hpp>

#include "../../order/oracle.hpp"
#include "../../order/stream_heap.hpp"
#include "time_credit.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class token_desk {
 public:
  struct tokens {
    stream_identity stream{stream_identity::kind::eager, nullptr};
    epoch_end reached{};
    std::size_t count = 0;
  };

  explicit token_desk(service_context& service) noexcept : service_{service} {}

  /// Until then, no fence gets a token. Comes before the pool's first use.
  void open() noexcept CUPOOL_UNLOCKED {
    oracle_ = &process_wide<order_oracle>();
    pool_ = oracle_->enrol(service_);
  }

  /// For the fence that ends `epoch`. Each token answers one stream, so much memory gets several.
  tokens due(stream_heap& item, std::uint64_t epoch, std::size_t pool_bytes) noexcept CUPOOL_LOCKED {
    // Freeing all of a pool must not use up its credit, since the last token matters most.
    const std::size_t least = std::max(least_for_token, 2 * pool_bytes / most_saved);
    if (oracle_ == nullptr || (item.freed_since_token < least && !item.owes_token) ||
        item.role != heap_role::stream || !item.stream_takes_returns())
      return {};
    const auto affordable = static_cast<std::size_t>(credit_.balance() / token_cost);
    if (affordable == 0) return {};
    const std::size_t wanted = std::min(item.freed_since_token / (2 * largest_page), fan_out);
    const std::size_t count = affordable > most_saved / 2 ? std::max<std::size_t>(wanted, 1) : 1;
    credit_.spend(token_cost * count);
    item.freed_since_token = 0;
    item.owes_token = false;
    item.last_token = epoch;
    return {{stream_identity::kind::eager, item.stream, item.id()}, epoch_end{pool_, &item, epoch}, count};
  }

  void leave(const tokens& promised) noexcept CUPOOL_UNLOCKED {
    for (std::size_t left = promised.count; left > 0; --left)
      oracle_->leave(promised.stream, promised.reached, service_);
  }

  /// A miss has a use for memory that has not finished.
  void note_demand() noexcept CUPOOL_LOCKED { credit_.add(token_cost * most_saved); }

  /// Makes the heap's next fence get a token.
  static void request(stream_heap& item) noexcept CUPOOL_LOCKED { item.owes_token = true; }

  /// Says whether there was news. It also takes the stream's own tokens back.
  [[nodiscard]] bool ask(const stream_identity& stream) const noexcept CUPOOL_UNLOCKED {
    return oracle_->ask(stream);
  }

  /// The last epoch of `other` whose work comes before all that `asking` will queue.
  [[nodiscard]] std::uint64_t followed(const stream_heap& asking,
                                       const stream_heap& other) const noexcept CUPOOL_LOCKED {
    if (&other == &asking) return asking.epoch();
    const std::uint64_t completed = other.fences.completed();
    if (other.last_token <= completed) return completed;
    return std::max(completed, oracle_->followed(asking.id(), pool_, &other));
  }

 private:
  static constexpr std::size_t most_saved = fan_out * fan_out;

  service_context& service_;
  order_oracle* oracle_ = nullptr;
  std::uint64_t pool_ = 0;
  time_credit credit_ CUPOOL_POOL_GUARDED{token_cost * most_saved, token_cost * most_saved};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
