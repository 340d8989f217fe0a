// How a buffer travels through multiprocessing, whose pickles can carry no descriptor and name no receiver.
//
// Pickling makes an *offer* in the process that has the memory, and gives a *ticket* for it. Whoever
// unpickles the ticket connects to that process, once, and *claims* the offer, which then arrives over an
// ordinary channel. Questions and refusals use a socket beside the channel.
//
// A *standing* offer is for memory whose lifetime and order someone else looks after, as PyTorch does for its
// tensors. It lends nothing, involves no stream, and can be claimed any number of times.
#pragma once

#include <cupool/ipc.hpp>

#include "local_sockets.hpp"

namespace cupool::python {

struct ticket {
  std::uint64_t server;
  std::uint64_t offer;
};

/// The name has the version of these messages.
inline abstract_address address_of_server(std::uint64_t server) { return {"offers-1", server}; }

struct question {
  enum class kind : std::uint64_t {
    open,     ///< The first. It brings the server's end of the channel, and has no answer.
    claim,    ///< Of an offer. Only a refusal is answered on this socket.
    arrived,  ///< The last claim's buffer is mapped or cannot be, so the server may exit. It has no answer.
    renew,    ///< Of a delivery that the asker still has: offers its block again, and answers with the offer.
    withdraw,  ///< Of an offer.
    is_open,   ///< Of an offer.
    view,      ///< A claim of a standing offer.
  };

  kind what;
  std::uint64_t serial;  ///< Its answer repeats it, so that one which comes too late can be dropped.
  std::uint64_t subject;
};

struct answer {
  std::uint64_t serial;
  std::uint64_t value;
  std::array<char, 400> refusal;  ///< Text, or empty.
};

/// The metadata of a claimed buffer.
struct delivery {
  std::uint64_t serial;
  std::uint64_t sequence;  ///< How many buffers the channel has carried before it.
};

/// How long both sides stay awake after a question: waking up takes longer than the other needs to go on.
/// Between two views, the receiver maps pages.
constexpr std::chrono::microseconds time_awake_after(question::kind asked) noexcept {
  return std::chrono::microseconds{asked == question::kind::view ? 1000 : 60};
}

/// As poll, but it stays awake at first.
template <std::size_t Count>
bool await_any(std::array<pollfd, Count>& watched, question::kind after,
               std::chrono::milliseconds timeout) noexcept {
  const auto until = std::chrono::steady_clock::now() + time_awake_after(after);
  do {
    if (::poll(watched.data(), Count, 0) > 0) return true;
    std::this_thread::yield();
  } while (std::chrono::steady_clock::now() < until);
  return ::poll(watched.data(), Count, static_cast<int>(timeout.count())) > 0;
}

}  // namespace cupool::python
