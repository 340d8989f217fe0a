// All of PyTorch's device memory on one GPU: the cache, the private pools, and the routes between them.
#pragma once

#include <string>

#include "cached_tensors.hpp"
#include "private_pool.hpp"
#include "routes.hpp"

namespace cupool::python {

/// What the devices of one engine have in common.
struct engine_settings {
  primary_contexts contexts;
  torch_calls calls;
  std::atomic<bool> registers{false};
};

/// Thread-safe. An ordinary tensor does not take its lock, unless a route is open.
class torch_device final : public reporting<device_memory>, public memory_keeper {
 public:
  torch_device(framework_pool& pool, engine_settings& settings)
      : reporting{pool}, settings_{settings}, cached_{pool, settings.contexts}, routes_{settings.contexts} {
    if (pool.pool().pages() != nullptr) {
      const std::size_t total = read_memory().total;
      graph_pages_.emplace(pool.pool().service(), total, detail::round_up(total, detail::zone));
      graph_pages_->make_shareable();
    }
    pool.keeper = this;
  }
  torch_device(const torch_device&) = delete;
  torch_device& operator=(const torch_device&) = delete;
  ~torch_device() { pool_.keeper = nullptr; }

  receipt allocate(const request& wanted) override {
    detail::require_driver_usable();
    if (has_routes_ || settings_.registers) {
      std::unique_lock lock{mutex_};
      const std::optional<pool_id> routed = routes_.pool_for(wanted.stream.handle);
      if (routed || settings_.registers) return allocate_in(lock, routed.value_or(no_private_pool), wanted);
    }
    if (wanted.address != nullptr)
      throw std::runtime_error{"cupool: a block can be placed at an address only in a private pool"};
    try {
      return cached_.allocate(wanted);
    } catch (const out_of_memory& error) {
      const std::lock_guard lock{mutex_};
      return borrow_or_throw(wanted, error.largest_free_bytes());
    }
  }

  /// Empty if no live block of this device starts there.
  std::optional<receipt> free(void* pointer, const call_site& site) {
    const std::optional<inventory::freed_block> freed = pool_.books().begin_free(address_of(pointer), site);
    if (!freed) return std::nullopt;
    if (freed->entry.in_arena) {
      const std::lock_guard lock{mutex_};
      pools_.at(freed->entry.pool).free(address_of(pointer));
    } else {
      cached_.free(pointer, freed->entry, settings_.calls.current_stream(pool_.device()));
    }
    return freed->totals;
  }

  void record_stream(const void* pointer, torch_stream stream) {
    // Every device's default stream has the same handle.
    CUstream name =
        stream.handle == nullptr && stream.device != pool_.device() ? CU_STREAM_LEGACY : stream.handle;
    const std::optional<inventory::found_block> found = pool_.books().find_block(address_of(pointer), name);
    if (!found || found->entry.stream == name) return;
    if (found->entry.in_arena) {
      const std::lock_guard lock{mutex_};
      pools_.at(found->entry.pool).record_stream(found->address, stream);
    } else {
      cached_.record_stream(*found, stream);
    }
  }

  [[nodiscard]] framework_pool& pool() const noexcept { return pool_; }

  /// The map that has a page at `address`, or null.
  [[nodiscard]] const detail::page_map* pages_at(std::uintptr_t address) const noexcept {
    if (!graph_pages_) return nullptr;
    const detail::page_map* const ordinary = pool_.pool().pages();
    if (ordinary->page_at(address).size != 0) return ordinary;
    return graph_pages_->page_at(address).size != 0 ? &*graph_pages_ : nullptr;
  }

  bool is_capturing() {
    if (!has_routes_) return false;
    const std::lock_guard lock{mutex_};
    for (const pool_id& failed : routes_.drop_failed_captures()) {
      --pools_.at(failed).references;
      dropped_routes_.insert(failed);
    }
    has_routes_ = !routes_.empty();
    return routes_.has_capture();
  }

  bool reclaim() override {
    if (is_capturing()) return false;
    const bool collected = settings_.calls.collect_sent_tensors();
    const bool freed = cached_.reclaim();
    return release_unused_pools(std::nullopt) || collected || freed;
  }

  /// PyTorch's own allocator waits for the device whenever it releases memory. So a program may free a tensor
  /// that any stream still uses, if it then calls `empty_cache`.
  void empty_cache() {
    reclaim();
    if (pool_.pool().peek_statistics().cached_bytes != 0) wait_for_device();
    pool_.pool().trim_to(0);
  }

  /// Releases the free memory of the pools that have no reference, or of one. Says whether there was any.
  bool release_unused_pools(std::optional<pool_id> only) {
    const std::lock_guard lock{mutex_};
    if (is_capturing()) return false;
    std::vector<private_pool*> unused;
    bool any = false;
    for (auto& [id, item] : pools_) {
      if (item.references != 0 || id != only.value_or(id)) continue;
      item.settle(/*all=*/true);
      unused.push_back(&item);
      any = any || item.has_pending() || item.has_idle();
    }
    if (any) wait_for_device();
    any = false;
    for (private_pool* item : unused) {
      item->settle(/*all=*/true);
      any = any || item->has_idle();
      item->release_idle();
      if (item->empty()) pools_.erase(pool_id{item->id});
    }
    return any;
  }

  std::size_t largest_request() override {
    const pool_statistics cache = pool_.pool().statistics();
    const std::size_t taken = cache.live_bytes + pool_.books().read_totals().in_arenas;
    return std::min(read_memory().free + cache.cached_bytes,
                    detail::saturating_minus(pool_.pool().capacity(), taken));
  }

  void set_limit(std::size_t bytes) override {
    detail::require_driver_usable();
    pool_.pool().set_capacity(bytes);
    if (pool_.statistics().reserved_bytes > bytes && !is_capturing()) pool_.trim_to(bytes);
  }

  void let_peer_in(int peer) {
    pool_.pool().enable_access_from(peer);
    const std::lock_guard lock{mutex_};
    open_graph_pages_to_peers();
    const detail::context_scope scope{settings_.contexts.of(peer)};
    detail::enable_peer_access(pool_.pool().service().context());
  }

  void retain_pool(pool_id pool, const std::shared_ptr<segment_source>& source) override {
    const std::lock_guard lock{mutex_};
    ++pool_named(pool, nullptr, source).references;
  }

  void release_pool(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    private_pool& found = existing(pool);
    if (found.references == 0)
      throw std::runtime_error{"cupool: " + name_of(pool) + " was released too often"};
    --found.references;
  }

  int references_to(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    return existing(pool).references;
  }

  void offer_pool_in_shortages(pool_id pool, bool offered) override {
    const std::lock_guard lock{mutex_};
    existing(pool).serves_shortages = offered;
  }

  void keep_segments_whole(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    existing(pool).splits_segments = false;
  }

  void begin_route(pool_id pool, std::function<bool(CUstream)> accepts) override {
    const std::lock_guard lock{mutex_};
    settle_pools();
    ++graph_pool_named(pool).references;
    routes_.begin(pool, std::move(accepts));
    has_routes_ = true;
  }

  void mark_capture(pool_id pool, torch_stream stream) override {
    const std::lock_guard lock{mutex_};
    routes_.mark_capture(pool, stream);
  }

  void end_route(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    if (!routes_.end(pool)) {
      // Whoever cleans up after a failed capture will also release its reference.
      if (dropped_routes_.extract(pool).empty())
        throw std::runtime_error{"cupool: no allocations are being routed to " + name_of(pool)};
      ++graph_pool_named(pool).references;
    }
    has_routes_ = !routes_.empty();
    if (!routes_.has_capture()) pools_.at(pool).settle(/*all=*/true);
  }

  std::vector<void*> live_blocks_of(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    return existing(pool).live_blocks();
  }

  std::shared_ptr<checkpoint> save(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    return existing(pool).save();
  }

  restoration restore(const checkpoint& saved) override {
    const auto& wanted = static_cast<const pool_checkpoint&>(saved);
    const std::lock_guard lock{mutex_};
    private_pool& pool = existing(wanted.pool);
    const std::shared_ptr<pool_checkpoint> before = pool.save();
    restoration result{pool.live_blocks(), {}};
    for (void* pointer : result.freed) free(pointer, {});
    if (pool.has_pending() && !is_capturing()) {
      pool.settle(/*all=*/true);
      wait_for_device();
      pool.settle(/*all=*/true);
    }
    if (!pool.restore(wanted)) {
      pool.restore(*before);
      throw std::runtime_error{"cupool: cannot restore a checkpoint whose memory the pool has released"};
    }
    result.allocated = pool.live_blocks();
    return result;
  }

 private:
  static std::string name_of(pool_id pool) {
    return "private pool (" + std::to_string(pool.first) + ", " + std::to_string(pool.second) + ")";
  }

  pool_statistics catch_up() override {
    detail::require_driver_usable();
    const std::lock_guard lock{mutex_};
    settle_pools();
    return reporting::catch_up();
  }

  /// NCCL registers every segment of a snapshot, and must get none whose pages can move or go.
  [[nodiscard]] bool shows_only_fixed_segments() const noexcept override { return settings_.registers; }

  detail::device_memory read_memory() {
    const detail::context_scope scope{pool_.pool().service().context()};
    return detail::read_device_memory();
  }

  void wait_for_device() {
    pool_.books().count(&figures::device_waits);
    pool_.pool().wait_for_device();
  }

  void settle_pools() {
    if (is_capturing()) return;
    for (auto& [id, item] : pools_) item.settle(/*all=*/true);
  }

  private_pool& existing(pool_id pool) {
    const auto found = pools_.find(pool);
    if (found == pools_.end()) throw std::runtime_error{"cupool: " + name_of(pool) + " does not exist"};
    return found->second;
  }

  private_pool& pool_named(pool_id pool, detail::page_map* pages, const std::shared_ptr<segment_source>& source) {
    return pools_.try_emplace(pool, pool_, settings_.contexts, pool, pages, source).first->second;
  }

  private_pool& graph_pool_named(pool_id pool) {
    if (pools_.count(pool) == 0) open_graph_pages_to_peers();
    return pool_named(pool, graph_pages_ && !settings_.registers ? &*graph_pages_ : nullptr, nullptr);
  }

  /// To those that reach the cache.
  void open_graph_pages_to_peers() {
    for (int peer = graph_pages_ ? detail::device_count() : 0; peer-- > 0;) {
      if (pool_.pool().pages()->is_accessible_from(peer) && !graph_pages_->is_accessible_from(peer))
        graph_pages_->set_access_from(peer, detail::permission::granted);
    }
  }

  std::optional<receipt> reuse_in(private_pool& pool, const request& wanted) {
    if (!wanted.stream.lasts && !is_capturing()) {
      const detail::stream_identity stream =
          detail::identify(stream_scope{settings_.contexts, wanted.stream}.get());
      if (stream.eager() && pool.is_newcomer(stream.handle, stream.id)) wait_for_device();
      if (stream.eager()) pool.accept(stream.handle, stream.id);
    }
    const bool may_settle = pool.has_pending() && !routes_.has_capture();
    if (may_settle) pool.settle(/*all=*/false);
    std::optional<receipt> found = pool.reuse(wanted);
    if (found || !may_settle) return found;
    pool.settle(/*all=*/true);
    return pool.reuse(wanted);
  }

  receipt allocate_in(std::unique_lock<std::recursive_mutex>& lock, pool_id id, const request& wanted) {
    for (bool is_last_try = false;; is_last_try = true) {
      private_pool& pool = pool_named(id, nullptr, nullptr);
      std::optional<receipt> found = reuse_in(pool, wanted);
      if (!found && wanted.address != nullptr)
        throw std::runtime_error{"cupool: " + name_of(id) +
                                 " has no free block at that address for this stream"};
      if (!found) found = pool.grow(wanted);
      if (found && is_last_try) pool_.books().count(&figures::retries);
      if (found) return *found;
      if (is_last_try || is_capturing()) break;
      if (pool.has_pending()) wait_for_device();
      lock.unlock();
      pool_.trim_to(0);
      lock.lock();
    }
    if (id == no_private_pool) return borrow_or_throw(wanted, 0);
    throw_shortage(wanted, 0);
  }

  receipt borrow_or_throw(const request& wanted, std::size_t largest_free) {
    for (auto& [id, item] : pools_) {
      if (!item.serves_shortages) continue;
      if (const std::optional<receipt> found = reuse_in(item, wanted)) return *found;
    }
    throw_shortage(wanted, largest_free);
  }

  [[noreturn]] void throw_shortage(const request& wanted, std::size_t largest_free) {
    pool_.books().count(&figures::retries);
    pool_.books().count(&figures::failures);
    const pool_statistics now = pool_.statistics();
    const std::size_t limit = pool_.pool().capacity();
    throw out_of_memory{
        wanted.bytes, now.live_bytes, now.cached_bytes, now.reserved_bytes, limit != SIZE_MAX ? limit : 0,
        largest_free};
  }

  engine_settings& settings_;
  cached_tensors cached_;
  std::optional<detail::page_map> graph_pages_;  ///< Empty unless the cache is on pages.
  std::atomic<bool> has_routes_{false};
  /// Recursive, since a user's allocator runs under it. It comes before all of the pool's locks.
  std::recursive_mutex mutex_;
  route_table routes_;
  std::multiset<pool_id> dropped_routes_;
  /// When NCCL may register all memory, ordinary tensors are in one that has no name and no reference.
  std::map<pool_id, private_pool> pools_;
};

}  // namespace cupool::python
