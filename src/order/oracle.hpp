// Asking the driver which stream is ordered after which.
//
// A token is a tiny block of a private driver pool that has nothing else free. One stream frees it. If the
// pool later gives it to another, then by the contract of stream-ordered allocation, that stream's further
// work follows all that the first had queued. No work ever touches a token.
//
// A token answers once. Driver 580 gives a stream its own tokens first, and then the oldest that it follows.
// Only speed and memory depend on that.
#pragma once

#include <algorithm>
#include <atomic>
#include <unordered_map>
#include <vector>

#include "../base/surroundings.hpp"
#include "../driver/device.hpp"
#include "../driver/native_pool.hpp"
#include "../driver/service_context.hpp"
#include "../driver/stream.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The end of an epoch of one heap.
struct epoch_end {
  std::uint64_t pool;  ///< From `order_oracle::enrol`.
  const void* heap;
  std::uint64_t epoch;
};

/// One serves all pools. Thread-safe. Its streams must be eager. A failure only makes it know less.
class order_oracle {
 public:
  static constexpr const char* process_wide_name = "order oracle";

  /// Gives a pool its number. The first call takes about 12 milliseconds, and 32 MiB of pinned memory.
  std::uint64_t enrol(service_context& service) noexcept CUPOOL_UNLOCKED {
    const mutex_lock lock{starting_};
    // That tool reports a token that is freed on a stream which does not follow its allocation.
    if (pool_ == nullptr && !under_compute_sanitizer()) start(service);
    return ++enrolled_;
  }

  /// Frees a token on `stream`. Its taker learns `reached`, and all that the stream is known to follow.
  void leave(const stream_identity& stream, epoch_end reached,
             service_context& service) noexcept CUPOOL_UNLOCKED try {
    if (pool_ == nullptr) return;
    const relaxed_capture relaxed;
    if (has_too_many_out(stream.id)) take_one(stream);
    CUdeviceptr token = take_spare(stream.id, reached);
    if (token == 0 && take_back_finished(service)) token = take_spare(stream.id, reached);
    try {
      if (token != 0) free_to_pool(token, stream.handle);
    } catch (const std::exception&) {
      take_in(token);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }

  /// Takes the tokens that the stream follows, until one has news of another stream. Says whether any had.
  bool ask(const stream_identity& stream) noexcept CUPOOL_UNLOCKED try {
    const relaxed_capture relaxed;
    answer last = pool_ != nullptr ? answer::old_news : answer::none;
    while (last == answer::old_news) last = take_one(stream);
    return last == answer::news;
  } catch (const std::exception&) {
    return false;
  }

  /// The last epoch of a heap that the stream's further work is known to follow. Never blocks.
  [[nodiscard]] std::uint64_t followed(unsigned long long stream, std::uint64_t pool,
                                       const void* heap) noexcept {
    const mutex_lock lock{mutex_};
    const auto asker = streams_.find(stream);
    if (asker == streams_.end()) return 0;
    for (const epoch_end& end : asker->second.follows) {
      if (end.pool == pool && end.heap == heap) return end.epoch;
    }
    return 0;
  }

  /// For tests, once all work has ended.
  void clear(service_context& service) CUPOOL_UNLOCKED {
    const mutex_lock stopping{starting_};
    if (pool_ == nullptr) return;
    const driver_scope scope{service};
    mutex_lock lock{mutex_};
    std::vector<CUdeviceptr> held = std::exchange(fillers_, {});
    held.insert(held.end(), spare_.begin(), spare_.end());
    spare_.clear(), tokens_.clear(), streams_.clear();
    lock.unlock();
    dismantle(pool_.exchange(nullptr), held, service.stream());
  }

 private:
  static constexpr std::size_t token_size = 512, token_count = 512;
  /// A stream with more takes its oldest back, so that a few cannot have them all.
  static constexpr std::size_t most_out = 32;
  /// These two bound the host memory. Nothing says when a stream is gone.
  static constexpr std::size_t most_streams = 4096, most_followed = 64;

  struct record {
    unsigned long long stream = 0;  ///< That it was left on.
    std::vector<epoch_end> follows;
    bool is_out = false;
  };

  struct known_stream {
    std::size_t tokens_out = 0;
    std::vector<epoch_end> follows;  ///< The latest news last.
  };

  enum class answer { none, old_news, news };

  answer take_one(const stream_identity& stream) CUPOOL_UNLOCKED {
    const CUdeviceptr token = allocate_from_pool(pool_, token_size, stream.handle);
    const mutex_lock lock{mutex_};
    const record* const taken = take_in_locked(token);
    if (taken == nullptr) return answer::none;
    if (taken->stream == stream.id) return answer::old_news;
    known_stream& asker = entry_of(stream.id);
    bool is_news = false;
    for (const epoch_end& end : taken->follows) is_news = learn(asker.follows, end) || is_news;
    return is_news ? answer::news : answer::old_news;
  }

  /// Says whether it was news.
  static bool learn(std::vector<epoch_end>& known, epoch_end news) {
    const auto same = std::find_if(known.begin(), known.end(), [&](const epoch_end& end) {
      return end.pool == news.pool && end.heap == news.heap;
    });
    if (same != known.end() && same->epoch >= news.epoch) return false;
    if (same != known.end() || known.size() == most_followed)
      known.erase(same != known.end() ? same : known.begin());
    known.push_back(news);
    return true;
  }

  static void dismantle(CUmemoryPool pool, const std::vector<CUdeviceptr>& held,
                        CUstream quiet) CUPOOL_UNLOCKED {
    const std::unique_ptr<CUmemPoolHandle_st, void (*)(CUmemoryPool)> owner{pool, destroy_pool};
    for (const CUdeviceptr block : held) free_to_pool(block, quiet);
    detail::synchronize(quiet);
  }

  /// Null if the machine has no host pools. A device pool would take 32 MiB of the card.
  static CUmemoryPool create_pool(int device) CUPOOL_UNLOCKED {
    memory_pool_properties smallest;
    smallest.cache = false;
    smallest.max_pool_size = driver_chunk;
    for (const int node : numa_nodes()) {
      native_pool made{nullptr, location::numa(node)};
      if (reaches_pinned_pools(device, made.place) &&
          try_create_pool(made, memory_kind::pinned, smallest) == CUDA_SUCCESS)
        return made.handle;
    }
    return nullptr;
  }

  void start(service_context& service) noexcept CUPOOL_UNLOCKED try {
    const driver_scope scope{service};
    CUstream quiet = service.stream();
    std::vector<CUdeviceptr> held;
    held.reserve(3 * token_count);
    CUmemoryPool pool = create_pool(service.device());
    if (pool == nullptr) return;
    try {
      // With the first, the driver would make the asking stream wait. The second makes each question slow.
      write_attribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_INTERNAL_DEPENDENCIES, 0);
      write_attribute(pool, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, 0);
      const auto hold = [&](std::size_t bytes) {
        const CUdeviceptr block = held.size() < held.capacity() ? allocate_from_pool(pool, bytes, quiet) : 0;
        if (block != 0) held.push_back(block);
        return block != 0;
      };
      while (held.size() < 2 * token_count && hold(token_size)) continue;
      if (held.size() < 2 * token_count) throw std::bad_alloc{};
      for (std::size_t bytes = driver_chunk; bytes >= token_size; bytes /= 2) hold(bytes);
      deal_out(held);
      pool_ = pool;
    } catch (const std::exception&) {
      dismantle(pool, held, quiet);
    }
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the next pool tries again.
  }

  /// Every other one of the first blocks is a token. Those between keep two tokens from merging.
  void deal_out(const std::vector<CUdeviceptr>& held) {
    std::unordered_map<CUdeviceptr, record> tokens;
    std::vector<CUdeviceptr> spare, fillers;
    for (std::size_t i = 0; i < held.size(); ++i)
      (i < 2 * token_count && i % 2 == 0 ? spare : fillers).push_back(held[i]);
    for (const CUdeviceptr token : spare) tokens[token];
    const mutex_lock lock{mutex_};
    tokens_.swap(tokens), spare_.swap(spare), fillers_.swap(fillers);
  }

  known_stream& entry_of(unsigned long long stream) CUPOOL_REQUIRES(mutex_) {
    if (streams_.size() >= most_streams && streams_.count(stream) == 0) streams_.clear();
    return streams_[stream];
  }

  bool has_too_many_out(unsigned long long stream) {
    const mutex_lock lock{mutex_};
    return entry_of(stream).tokens_out >= most_out;
  }

  /// Zero if there is none.
  CUdeviceptr take_spare(unsigned long long stream, epoch_end reached) {
    const mutex_lock lock{mutex_};
    if (spare_.empty()) return 0;
    const CUdeviceptr token = spare_.back();
    known_stream& leaver = entry_of(stream);
    record& left = tokens_.at(token);
    left.follows = leaver.follows;
    learn(left.follows, reached);
    left.stream = stream;
    left.is_out = true;
    ++leaver.tokens_out;
    spare_.pop_back();
    return token;
  }

  /// Makes a token spare, and gives what it said. Null for any other address.
  const record* take_in_locked(CUdeviceptr token) noexcept CUPOOL_REQUIRES(mutex_) {
    const auto found = tokens_.find(token);
    if (found == tokens_.end() || !std::exchange(found->second.is_out, false)) return nullptr;
    const auto leaver = streams_.find(found->second.stream);
    if (leaver != streams_.end()) leaver->second.tokens_out = saturating_minus(leaver->second.tokens_out, 1);
    spare_.push_back(token);
    return &found->second;
  }

  bool take_in(CUdeviceptr token) noexcept {
    const mutex_lock lock{mutex_};
    return take_in_locked(token) != nullptr;
  }

  /// A stream that follows nobody gets the tokens that a synchronise has covered. For the others that have
  /// finished, the driver must look at their streams. Another thread's answers are no less true meanwhile.
  bool take_back_finished(service_context& service) CUPOOL_UNLOCKED {
    CUstream quiet = service.stream();
    const auto take_any = [&] { return take_in(allocate_from_pool(pool_, token_size, quiet)); };
    if (take_any()) return true;
    write_attribute(pool_, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, 1);
    const bool taken = take_any();
    write_attribute(pool_, CU_MEMPOOL_ATTR_REUSE_ALLOW_OPPORTUNISTIC, 0);
    return taken;
  }

  mutex starting_;
  std::uint64_t enrolled_ CUPOOL_GUARDED_BY(starting_) = 0;
  std::atomic<CUmemoryPool> pool_{nullptr};

  mutex mutex_;  ///< Never held during a call to the driver.
  std::unordered_map<CUdeviceptr, record> tokens_ CUPOOL_GUARDED_BY(mutex_);
  std::vector<CUdeviceptr> spare_ CUPOOL_GUARDED_BY(mutex_), fillers_ CUPOOL_GUARDED_BY(mutex_);
  std::unordered_map<unsigned long long, known_stream> streams_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
