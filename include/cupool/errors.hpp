// What cupool throws, and where it reports a free that it must refuse.
#pragma once

#include <driver_types.h>

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdio>
#include <cupool/detail/base/process.hpp>
#include <cupool/detail/base/text.hpp>
#include <memory>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>

CUPOOL_BEGIN_NAMESPACE

/// A CUDA call failed, or CUDA cannot be used in this process.
class CUPOOL_VISIBLE cuda_error : public std::runtime_error {
 public:
  cuda_error(cudaError_t code, const std::string& message) : std::runtime_error{message}, code_{code} {}

  /// The driver's and the runtime's codes share their numbers.
  [[nodiscard]] cudaError_t code() const noexcept { return code_; }

 private:
  cudaError_t code_;
};

namespace detail {

struct full_scope {
  const std::string &name, &label;
  std::size_t live, limit;
};

struct full_memory {
  const char *action, *place, *advice;
  std::size_t room;
};

}  // namespace detail

/// A pool could not serve a request even after reclaiming everything idle, or a scope's limit had no room for
/// it. Both stay usable.
class CUPOOL_VISIBLE out_of_memory : public std::bad_alloc {
 public:
  /// `limit` is the pool's `max_pool_size`, or zero.
  out_of_memory(std::size_t requested, std::size_t live, std::size_t cached, std::size_t reserved,
                std::size_t limit = 0, std::size_t largest_free = 0, cudaStream_t stream = nullptr) noexcept
      : requested_{requested},
        live_{live},
        cached_{cached},
        reserved_{reserved},
        largest_free_{largest_free},
        stream_{stream} {
    using detail::size_text;
    std::snprintf(
        message_.data(), message_.size(),
        "cupool: out of memory: requested %s with %s live, %s cached and %s reserved%s%s; the largest free "
        "block in the cache is %s. %s",
        size_text(requested).data(), size_text(live).data(), size_text(cached).data(),
        size_text(reserved).data(), limit != 0 ? "; max_pool_size is " : "",
        limit != 0 ? size_text(limit).data() : "", size_text(largest_free).data(), advice(limit));
  }

  out_of_memory(std::size_t requested, cudaStream_t stream, const detail::full_scope& full)
      : requested_{requested},
        live_{full.live},
        stream_{stream},
        scope_{std::make_shared<const std::string>(full.name)} {
    using detail::size_text;
    constexpr std::size_t longest = 210;  // Of the label, whose end says most.
    const std::size_t cut = full.label.size() > longest ? full.label.size() - longest : 0;
    std::snprintf(message_.data(), message_.size(),
                  "cupool: out of memory: requested %s, but scope \"%s%.210s\" has %s live and a limit of "
                  "%s. Free some of its blocks, or raise its limit.",
                  size_text(requested).data(), cut != 0 ? "..." : "", &full.label[cut],
                  size_text(full.live).data(), size_text(full.limit).data());
  }

  /// For a sleep or a wake. The figures below `requested_bytes` are zero.
  out_of_memory(std::size_t requested, const detail::full_memory& full) noexcept
      : requested_{requested}, live_{0}, stream_{nullptr} {
    std::snprintf(message_.data(), message_.size(),
                  "cupool: out of memory: to %s takes %s, but %s has room for %s. %s", full.action,
                  detail::size_text(requested).data(), full.place, detail::size_text(full.room).data(),
                  full.advice);
  }

  [[nodiscard]] const char* what() const noexcept override { return message_.data(); }

  /// The request's, with `cudaStreamLegacy` or `cudaStreamPerThread` for the null stream. Null for a
  /// synchronous call.
  [[nodiscard]] cudaStream_t stream() const noexcept { return stream_; }
  /// The name of the scope whose limit was met. Empty if the pool itself had no room. For a scope,
  /// `live_bytes` are its own, and the figures below that are zero.
  [[nodiscard]] std::string_view scope() const noexcept { return scope_ ? *scope_ : std::string_view{}; }

  [[nodiscard]] std::size_t requested_bytes() const noexcept { return requested_; }
  [[nodiscard]] std::size_t live_bytes() const noexcept { return live_; }
  [[nodiscard]] std::size_t cached_bytes() const noexcept { return cached_; }
  [[nodiscard]] std::size_t reserved_bytes() const noexcept { return reserved_; }
  /// The largest gap between the live blocks in the pool's cache.
  [[nodiscard]] std::size_t largest_free_bytes() const noexcept { return largest_free_; }

 private:
  [[nodiscard]] const char* advice(std::size_t limit) const noexcept {
    if (limit != 0 && (requested_ > limit || live_ > limit - requested_))
      return "Free some blocks, or raise max_pool_size.";
    if (cached_ >= requested_) {
      return "The cached memory lies between live blocks, or a graph or another process holds it: destroy "
             "unused "
             "graphs, or give long-lived blocks a pool of their own.";
    }
    if (limit != 0 && (reserved_ > limit - requested_))
      return "Live blocks cut the rest into pieces: raise max_pool_size, or give long-lived blocks a pool of "
             "their own.";
    return "The machine has no more: free some blocks, or trim the other pools and allocators that share it.";
  }

  std::size_t requested_, live_, cached_ = 0, reserved_ = 0, largest_free_ = 0;
  cudaStream_t stream_;
  std::shared_ptr<const std::string> scope_;
  std::array<char, 384> message_{};
};

/// A free of something that is not a live block of the pool, which the pool ignores. Or a free on a stream
/// from inside a host function, whose block comes back only at a trim or exhaustion.
struct invalid_free {
  void* pointer;
  std::size_t bytes;
  const char* reason;
};

/// Must not throw. Runs with no lock held.
using invalid_free_handler = void (*)(const invalid_free&);

namespace detail {

/// `outcome` says what the pool did with the free.
inline void report(const invalid_free& error, const char* outcome = "ignored") noexcept {
  if (const invalid_free_handler handler = process().invalid_free_handler) return handler(error);
  std::fprintf(stderr, "cupool: %s the free of %p (%zu bytes): %s\n", outcome, error.pointer, error.bytes,
               error.reason);
}

}  // namespace detail

/// Replaces the handler of every pool and returns the previous one. Null is the default, which prints a line.
inline invalid_free_handler set_invalid_free_handler(invalid_free_handler handler) noexcept {
  return detail::process().invalid_free_handler.exchange(handler);
}

CUPOOL_END_NAMESPACE
