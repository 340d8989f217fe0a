// All of PyTorch's device memory on one GPU: the cache and the private pools, under one limit.
#pragma once

#include "cached_tensors.hpp"
#include "checked_arenas.hpp"
#include "private_pools.hpp"

namespace cupool::python {

/// Thread-safe.
class torch_device final : public reporting<device_memory>, public memory_keeper {
 public:
  torch_device(framework_pool& pool, engine_state& shared)
      : reporting{pool},
        shared_{shared},
        fixes_all_{lacks_shareable_pages()},
        cached_{pool, shared.contexts},
        private_{pool, shared, fixes_all_ ? segments::fixed : segments::on_pages_unless_fixed} {
    if (pool.pool().checks() != nullptr) checked_.emplace(pool, private_, shared.contexts);
    pool.keeper = this;
  }
  torch_device(const torch_device&) = delete;
  torch_device& operator=(const torch_device&) = delete;
  ~torch_device() { pool_.keeper = nullptr; }

  [[nodiscard]] framework_pool& pool() const noexcept { return pool_; }
  private_pools& pools() noexcept override { return private_; }

  receipt allocate(const request& wanted) override {
    detail::require_driver_usable();
    if (const std::optional<destination> to = destination_of(wanted)) {
      request routed = wanted;
      if (to->pool == no_private_pool) routed.fixed = needs_fixed_segment(wanted);
      return allocate_in(*to, routed, overflow::allowed);
    }
    if (wanted.address != nullptr)
      throw std::runtime_error{"cupool: a block can be placed at an address only in a private pool"};
    return allocate_in_cache(wanted);
  }

  /// For another framework, whose stream may not last. `free` takes it back.
  void* allocate_tagged(region_tag tag, CUstream stream, std::size_t bytes, overflow to_host) {
    detail::require_driver_usable();
    const torch_stream on{stream, pool_.device(), /*lasts=*/false};
    const detail::stream_identity now = detail::identify(stream_scope{shared_.contexts, on}.get());
    const pool_id pool = now.capturing() ? private_.pool_of_capture(now) : no_private_pool;
    return allocate_in({pool, tag}, {bytes, on}, to_host).pointer;
  }

  /// Returns the bytes of those tags that cannot sleep.
  std::size_t sleep(const tag_choice& tags, contents what) {
    private_.is_capturing();  // A capture that has failed is no longer in the way.
    reclaim_unless_graphs_exist();
    std::size_t awake = 0;
    const auto step = [&] {
      awake = private_.with_regions([&](regions& all) { return all.sleep(tags, what); });
    };
    checked_ ? checked_->around_sleep(step) : step();
    return awake;
  }

  void wake(const tag_choice& tags, backups afterwards) {
    private_.is_capturing();
    if (checked_) checked_->checks.give_way(detail::give_way_depth::all_with_waits);
    private_.with_regions([&](regions& all) {
      all.wake(tags, afterwards, [&] {
        unless_capturing([&] { pool_.wait_for_device(); });
        if (pool_.captures().horizon() == 0) private_.release_unused(std::nullopt);
        unless_capturing([&] { pool_.pool().trim_to(0); });
      });
    });
    if (checked_) checked_->after_wake();
  }

  detail::checker* checks() override { return checked_ ? &checked_->checks : nullptr; }

  absent_bytes absent() override {
    absent_bytes sum;
    private_.with_regions(
        [&](regions& all) { all.for_each([&](const region& one) { one.add_absent_to(sum); }); });
    return sum;
  }

  void follow_peers() override {
    private_.with_regions([](regions& all) { all.for_each([](region& one) { one.follow_peers(); }); });
  }

  /// Empty if no live block of this device starts there.
  std::optional<receipt> free(void* pointer, const call_site& site) {
    if (const std::optional<receipt> done = checked_ ? checked_->free(pointer, site) : std::nullopt)
      return done;
    const std::optional<inventory::freed_block> freed = pool_.books().begin_free(address_of(pointer), site);
    if (!freed) return std::nullopt;
    if (freed->entry.in_arena) {
      private_.free(freed->entry.pool, address_of(pointer));
    } else {
      cached_.free(pointer, freed->entry);
    }
    return freed->totals;
  }

  void record_stream(const void* pointer, torch_stream stream) {
    // Every device's default stream has the same handle.
    CUstream name =
        stream.handle == nullptr && stream.device != pool_.device() ? CU_STREAM_LEGACY : stream.handle;
    const std::optional<inventory::found_block> found = pool_.books().find_block(address_of(pointer), name);
    if (!found || found->entry.stream == name) return;
    found->entry.in_arena ? private_.record_stream(found->entry.pool, found->address, stream)
                          : cached_.record_stream(*found, stream);
  }

  [[nodiscard]] const detail::page_map* pages_at(std::uintptr_t address) const noexcept override {
    const detail::page_map* const pages = pool_.pool().pages();
    return pages != nullptr && pages->page_at(address).size != 0 ? pages : private_.pages_at(address);
  }

  bool reclaim() override {
    if (private_.is_capturing()) return false;
    bool any = shared_.calls.collect_sent_tensors();
    if (checked_) checked_->checks.give_way(detail::give_way_depth::all_with_waits);
    unless_capturing([&] { any = cached_.reclaim() || any; });
    return private_.release_unused(std::nullopt) || any;
  }

  /// PyTorch's own allocator waits for the device whenever it releases memory. So a program may free a tensor
  /// that any stream still uses, if it then calls `empty_cache`. Does nothing during a capture.
  void trim_to(std::size_t bytes) {
    reclaim();
    unless_capturing([&] {
      if (pool_.pool().peek_statistics().cached_bytes != 0) pool_.wait_for_device();
      pool_.trim_cache_to(bytes);
    });
  }

  std::size_t largest_request() override {
    const pool_statistics cache = pool_.pool().statistics();
    const std::size_t taken =
        cache.live_bytes - cache.host_bytes +
        detail::saturating_minus(pool_.books().read_totals().in_arenas, absent().reserved);
    return std::min(read_memory().free + cache.cached_bytes,
                    detail::saturating_minus(pool_.pool().capacity(), taken));
  }

  void set_limit(std::size_t bytes) override {
    detail::require_driver_usable();
    pool_.pool().set_capacity(bytes);
    if (pool_.statistics().reserved_bytes > bytes) trim_to(bytes);
  }

  void let_peer_in(int peer) {
    pool_.pool().enable_access_from(peer);
    private_.with_regions([&](regions& all) { all.for_each([&](region& one) { one.open_to(peer); }); });
    const detail::context_scope scope{shared_.contexts.of(peer)};
    detail::enable_peer_access(pool_.pool().service().context());
  }

 private:
  pool_statistics catch_up() override {
    detail::require_driver_usable();
    private_.settle();
    cached_.settle();
    return reporting::catch_up();
  }

  /// NCCL registers every segment of a snapshot, and must get none whose pages can move or go.
  [[nodiscard]] bool shows_only_fixed_segments() const noexcept override { return shared_.registers; }

  detail::device_memory read_memory() {
    const detail::context_scope scope{pool_.pool().service().context()};
    return detail::read_device_memory();
  }

  /// If the pool is older than the backend, or UCX is in use. Any tensor may be sent to another process.
  [[nodiscard]] bool lacks_shareable_pages() const {
    const detail::page_map* const pages = pool_.pool().pages();
    return pages != nullptr && !pages->is_shareable() && detail::can_share_pages(pool_.device());
  }

  [[nodiscard]] bool needs_fixed_segment(const request& wanted) const noexcept {
    return fixes_all_ || shared_.registers || (wanted.fixed && pool_.pool().backing() != backing::plain);
  }

  /// Empty for an allocation that belongs in the cache.
  std::optional<destination> destination_of(const request& wanted) {
    const std::optional<destination> routed = private_.route_of(wanted.stream.handle);
    const tagging own = own_tagging;
    region_tag tag = own.tag != nullptr || !routed ? own.tag : routed->tag;
    if (tag != nullptr &&
        (own.is_paused || pool_.pool().pages() == nullptr || shared_.workspaces.has(wanted.caller)))
      tag = nullptr;
    if (routed) return destination{routed->pool, tag};
    if (tag == nullptr && !needs_fixed_segment(wanted)) return std::nullopt;
    return destination{no_private_pool, tag};
  }

  /// A graph may use what was freed, so that sleeps too.
  void reclaim_unless_graphs_exist() {
    if (pool_.captures().horizon() == 0) reclaim();
  }

  template <class Wait>
  void unless_capturing(Wait wait) {
    if (!private_.is_capturing()) shared_.unless_capturing(pool_.device(), wait);
  }

  /// The memory of the pools that were offered comes before the host's.
  receipt allocate_in_cache(const request& wanted) {
    for (bool borrows = private_.has_offers();; borrows = false) {
      const overflow to_host =
          borrows && pool_.pool().overflow_size() != 0 ? overflow::forbidden : overflow::allowed;
      try {
        return cached_.allocate(wanted, to_host);
      } catch (const out_of_memory& error) {
        if (const std::optional<receipt> found = private_.borrow(wanted)) return *found;
        if (to_host == overflow::allowed) throw_shortage(wanted, error.largest_free_bytes());
      }
    }
  }

  receipt allocate_in(const destination& to, const request& wanted, overflow to_host) {
    const auto take = [&](const request& sized) { return take_from(to, sized, to_host); };
    return checked_ && to.pool == no_private_pool ? checked_->allocate(wanted, take) : take(wanted);
  }

  receipt take_from(const destination& to, const request& wanted, overflow to_host) {
    if (const std::optional<receipt> found = private_.allocate(to, wanted, overflow::forbidden))
      return *found;
    trim_to(0);
    std::optional<receipt> found = private_.allocate(to, wanted, overflow::forbidden);
    // A borrowed block would lose its tag.
    if (!found && to.pool == no_private_pool && to.tag == nullptr) found = private_.borrow(wanted);
    if (!found && to_host == overflow::allowed && pool_.pool().overflow_size() != 0)
      found = private_.allocate(to, wanted, overflow::allowed);
    if (!found) throw_shortage(wanted, 0);
    pool_.books().count(&figures::retries);
    return *found;
  }

  [[noreturn]] void throw_shortage(const request& wanted, std::size_t largest_free) {
    pool_.books().count(&figures::retries);
    pool_.books().count(&figures::failures);
    const pool_statistics now = pool_.statistics();
    const std::size_t capacity = pool_.pool().capacity(), limit = capacity != SIZE_MAX ? capacity : 0;
    throw out_of_memory{wanted.bytes,       now.live_bytes, now.cached_bytes,
                        now.reserved_bytes, limit,          largest_free};
  }

  engine_state& shared_;
  const bool fixes_all_;
  cached_tensors cached_;
  private_pools private_;
  std::optional<checked_arenas> checked_;
};

}  // namespace cupool::python
