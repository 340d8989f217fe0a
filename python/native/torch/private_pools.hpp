// The private pools of one GPU, and the routes that lead to them.
#pragma once

#include <string>

#include "engine_state.hpp"
#include "private_pool.hpp"
#include "regions.hpp"
#include "routes.hpp"

namespace cupool::python {

/// Thread-safe.
class private_pools final : public private_memory {
 public:
  private_pools(framework_pool& pool, engine_state& shared, segments of_graphs)
      : pool_{pool}, shared_{shared}, of_graphs_{of_graphs}, routes_{shared.contexts}, regions_{pool} {}

  /// Without a route, it takes no lock.
  std::optional<destination> route_of(CUstream stream) {
    if (!has_routes_ && !has_capture_) return std::nullopt;
    const std::lock_guard lock{mutex_};
    if (!has_routes_) note_routes();  // A capture can end after its route.
    return routes_.find(stream);
  }

  /// For a capture that PyTorch knows nothing of. The pool has a reference for as long as the graph lasts.
  pool_id pool_of_capture(const detail::stream_identity& capturing) {
    const std::lock_guard lock{mutex_};
    const pool_id id{ULLONG_MAX, capturing.id};
    if (foreign_graphs_.count(id) != 0) return id;
    private_pool& made = pool_named(id, segments::on_pages_unless_fixed, nullptr);
    foreign_graphs_.emplace(id, capture_log::watch(capturing));
    ++made.references;
    return id;
  }

  /// Empty if there is no room.
  std::optional<receipt> allocate(const destination& to, const request& asked, overflow to_host) {
    const std::lock_guard lock{mutex_};
    const pool_id id = to.pool;
    const arena_request wanted{asked, &regions_.named(to.tag), to_host == overflow::allowed};
    wanted.within->require_awake();
    private_pool& pool = pool_named(id, segments::on_pages_unless_fixed, nullptr);
    std::optional<receipt> found = reuse_in(pool, wanted);
    if (!found && follows_captures_ && has_capture_ && pool.has_pending() &&
        pool.settle_in_capture(wanted.stream))
      found = pool.reuse(wanted);
    if (!found && wanted.address != nullptr) found = pool.reuse({asked, wanted.within, /*overflows=*/true});
    if (!found && wanted.address != nullptr) refuse(id, "has no free block at that address for this stream");
    if (!found) {
      // As many of the cache's free pages make way, if they have finished.
      shared_.unless_capturing(pool_.device(), [&] {
        if (!stream_scope{shared_.contexts, wanted.stream}.may_capture()) pool_.pool().fence_loose_memory();
      });
      found = pool.grow(wanted);
    }
    if (!found && pool.has_pending() && wait_for_device()) found = reuse_in(pool, wanted);
    if (found && has_capture_ && id != no_private_pool)
      pool.note_birth(address_of(found->pointer), captures_);
    return found;
  }

  /// From the free memory of a pool that was offered for shortages.
  std::optional<receipt> borrow(const request& wanted) {
    const std::lock_guard lock{mutex_};
    std::optional<receipt> found;
    for (auto next = pools_.begin(); next != pools_.end() && !found; ++next) {
      if (next->second.serves_shortages) found = reuse_in(next->second, {wanted, &regions_.untagged()});
    }
    return found;
  }

  /// Whether a pool has ever been offered for shortages.
  [[nodiscard]] bool has_offers() const noexcept { return has_offers_; }

  /// Follows the inventory's `begin_free`.
  void free(pool_id id, std::uintptr_t address) {
    const std::lock_guard lock{mutex_};
    private_pool& pool = pools_.at(id);
    if (follows_captures_ && has_capture_ && pool.birth_of(address) == captures_)
      pool.note_captured_uses(address);
    pool.free(address, later_pools(pool, address));
  }

  void record_stream(pool_id id, std::uintptr_t address, torch_stream stream) {
    const std::lock_guard lock{mutex_};
    pools_.at(id).record_stream(address, stream);
  }

  /// Also ends the routes of this thread's failed captures.
  bool is_capturing() {
    if (!has_routes_ && !has_capture_) return false;
    const std::lock_guard lock{mutex_};
    for (const pool_id& failed : routes_.drop_failed_captures()) {
      pools_.at(failed).drop_reference();
      dropped_routes_.insert(failed);
    }
    note_routes();
    return has_capture_;
  }

  /// Takes back the blocks that other streams have finished with.
  void settle() {
    const std::lock_guard lock{mutex_};
    if (is_capturing()) return;
    for (auto& [id, item] : pools_) item.settle(/*all=*/true);
  }

  /// Releases the free memory of the pools that have no reference, or of one. Says whether there was any.
  bool release_unused(std::optional<pool_id> only) {
    const std::lock_guard lock{mutex_};
    forget_foreign_graphs();
    const auto is_gone = [&](pool_id id) { return pools_.count(id) == 0 || pools_.at(id).references == 0; };
    const auto is_unused = [&](pool_id id) { return is_gone(id) && id == only.value_or(id); };
    settle();
    const bool worth_a_wait = std::any_of(pools_.begin(), pools_.end(), [&](const auto& entry) {
      const auto& [id, item] = entry;
      return item.has_unused_loans(is_gone) || (is_unused(id) && (item.has_pending() || item.has_idle()));
    });
    const bool has_waited = worth_a_wait && wait_for_device();
    bool any = false;
    for (auto next = pools_.begin(); next != pools_.end();) {
      auto& [id, item] = *next;
      if (has_waited) {
        item.take_back(is_gone);
        item.settle(/*all=*/true);
      }
      if (has_waited && is_unused(id)) {
        any = any || item.has_idle();
        item.release_idle();
      }
      next = is_unused(id) && item.empty() ? pools_.erase(next) : std::next(next);
    }
    return any;
  }

  /// Runs `use(regions)` while no other thread can allocate here.
  template <class Use>
  auto with_regions(Use use) {
    const std::lock_guard lock{mutex_};
    return use(regions_);
  }

  [[nodiscard]] const detail::page_map* pages_at(std::uintptr_t address) const noexcept {
    return regions_.pages_at(address);
  }

  void retain(pool_id pool, const std::shared_ptr<segment_source>& source) override {
    const std::lock_guard lock{mutex_};
    ++pool_named(pool, segments::fixed, source).references;
  }

  void release(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    private_pool& found = existing(pool);
    if (found.references == 0) refuse(pool, "was released too often");
    found.drop_reference();
  }

  int references_to(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    return existing(pool).references;
  }

  void offer_in_shortages(pool_id pool, bool offered) override {
    const std::lock_guard lock{mutex_};
    existing(pool).serves_shortages = offered;
    has_offers_ = has_offers_ || offered;
  }

  void keep_segments_whole(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    existing(pool).splits_segments = false;
  }

  void follow_captures(bool wanted) override { follows_captures_ = wanted; }

  void begin_route(pool_id pool, std::function<bool(CUstream)> accepts) override {
    const std::lock_guard lock{mutex_};
    settle();
    private_pool& found = graph_pool_named(pool);
    found.take_back(everyone);
    routes_.begin(pool, std::move(accepts));
    ++found.references;
    note_routes();
  }

  void mark_capture(pool_id pool, torch_stream stream) override {
    const std::lock_guard lock{mutex_};
    if (!routes_.mark_capture(pool, stream)) return;
    // A capture takes only finished memory, and allows no context fence. Around a conditional node, it goes
    // on.
    if (!routes_.is_in_open_capture(stream)) pool_.pool().fence_loose_memory();
    private_pool& found = pools_.at(pool);
    found.last_capture = ++captures_;
    if (!found.graphs_gone) found.graphs_gone = std::make_shared<std::atomic<bool>>(false);
    note_routes();
    open_->add_graph(found.graphs_gone);
  }

  void end_route(pool_id pool) override {
    const std::lock_guard lock{mutex_};
    if (!routes_.end(pool)) {
      // Whoever cleans up after a failed capture will also release its reference.
      if (dropped_routes_.extract(pool).empty()) refuse(pool, "has no allocations routed to it");
      ++graph_pool_named(pool).references;
    }
    note_routes();
    if (!has_capture_) pools_.at(pool).settle(/*all=*/true);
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
    for (void* pointer : result.freed) {
      pool_.books().begin_free(address_of(pointer));
      pool.free(address_of(pointer), {});
    }
    pool.take_back(everyone);
    settle();
    if (pool.has_pending() && wait_for_device()) pool.settle(/*all=*/true);
    if (!pool.restore(wanted)) {
      pool.restore(*before);
      refuse(pool.id, "has released the memory of this checkpoint");
    }
    result.allocated = pool.live_blocks();
    return result;
  }

 private:
  /// A pool that is used again takes back all its loans, as PyTorch lets it reuse whatever was freed.
  static bool everyone(pool_id /*borrower*/) noexcept { return true; }

  [[noreturn]] static void refuse(pool_id pool, const char* reason) {
    throw std::runtime_error{"cupool: private pool (" + std::to_string(pool.first) + ", " +
                             std::to_string(pool.second) + ") " + reason};
  }

  void note_routes() {
    has_routes_ = !routes_.empty();
    const bool now = routes_.has_capture();
    if (now != has_capture_)
      open_ = now ? std::make_unique<capture_log::open_capture>(pool_.captures()) : nullptr;
    has_capture_ = now;
  }

  /// False if a capture forbids it.
  bool wait_for_device() {
    return !is_capturing() && shared_.unless_capturing(pool_.device(), [&] { pool_.wait_for_device(); });
  }

  /// A tensor from one capture stays valid, even after its free, for the graphs that were captured while it
  /// lived. Those of its own pool take turns with it. This gives the other pools.
  [[nodiscard]] std::vector<pool_id> later_pools(const private_pool& own, std::uintptr_t address) const {
    std::vector<pool_id> result;
    const std::uint64_t birth = own.birth_of(address);
    if (birth >= captures_) return result;
    for (const auto& [id, item] : pools_) {
      if (id != own.id && item.references != 0 && item.last_capture > birth) result.push_back(id);
    }
    return result;
  }

  private_pool& existing(pool_id pool) {
    const auto found = pools_.find(pool);
    if (found == pools_.end()) refuse(pool, "does not exist");
    return found->second;
  }

  private_pool& pool_named(pool_id pool, segments kind, const std::shared_ptr<segment_source>& source) {
    return pools_.try_emplace(pool, pool_, shared_, pool, kind, source).first->second;
  }

  private_pool& graph_pool_named(pool_id pool) {
    return pool_named(pool, shared_.registers || shared_.fixes_graphs ? segments::fixed : of_graphs_,
                      nullptr);
  }

  void forget_foreign_graphs() {
    for (auto next = foreign_graphs_.begin(); next != foreign_graphs_.end();) {
      const auto graph = next++;
      if (!*graph->second) continue;
      pools_.at(graph->first).drop_reference();
      foreign_graphs_.erase(graph);
    }
  }

  std::optional<receipt> reuse_in(private_pool& pool, const arena_request& wanted) {
    if (!wanted.stream.lasts) {
      const detail::stream_identity stream =
          detail::identify(stream_scope{shared_.contexts, wanted.stream}.get());
      if (stream.eager() && (!pool.is_newcomer(stream.handle, stream.id) || wait_for_device()))
        pool.accept(stream.handle, stream.id);
    }
    const bool may_settle = pool.has_pending() && !has_capture_;
    if (may_settle) pool.settle(/*all=*/false);
    std::optional<receipt> found = pool.reuse(wanted);
    if (found || !may_settle) return found;
    pool.settle(/*all=*/true);
    return pool.reuse(wanted);
  }

  framework_pool& pool_;
  engine_state& shared_;
  const segments of_graphs_;
  std::atomic<bool> has_routes_{false}, has_capture_{false}, follows_captures_{false}, has_offers_{false};
  /// Recursive, since a user's allocator runs under it. It comes before all other locks.
  std::recursive_mutex mutex_;
  route_table routes_;
  std::unique_ptr<capture_log::open_capture> open_;  ///< While it has a capture.
  std::multiset<pool_id> dropped_routes_;
  std::uint64_t captures_ = 0;
  regions regions_;
  std::map<pool_id, graph_end> foreign_graphs_;
  /// The ordinary tensors that have a tag or need fixed segments are in one with no name and no reference. So
  /// are CuPy's arrays that have a tag, outside a capture.
  std::map<pool_id, private_pool> pools_;
};

}  // namespace cupool::python
