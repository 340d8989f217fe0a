// The engine behind the PyTorch backend: it finds each pointer's device, and has what spans all devices.
#pragma once

#include "../frameworks/pool_table.hpp"
#include "shared_tensors.hpp"
#include "torch_device.hpp"

namespace cupool::python {

class torch_engine final : public engine {
 public:
  explicit torch_engine(pool_table& pools) noexcept : pools_{pools} {}

  void start(const torch_calls& calls) override {
    shared_.calls = calls;
    // Such memory is pinned in steps of 2 MiB and not 32, and every CUDA call accepts it.
    pools_.set_pinned_backing(backing::plain);
    pools_.expect_sharing();
  }

  void set_listeners(listener* for_devices, listener* for_pinned) override {
    pools_.set_audience(memory_kind::device, for_devices);
    pools_.set_audience(memory_kind::pinned, for_pinned);
  }

  void allow_registration() override { shared_.registers = true; }
  void fix_graph_memory() override { shared_.fixes_graphs = true; }
  void notice_ended_captures() override {
    if (detail::driver_usable()) devices_.for_each([](torch_device& on) { on.pools().is_capturing(); });
  }

  torch_device& device(int index) override {
    return devices_.get(index, [&] {
      return std::make_unique<torch_device>(pools_.get(memory_kind::device, index), shared_);
    });
  }

  device_memory* find_device(int index) override {
    return pools_.find(memory_kind::device, index) != nullptr && detail::driver_usable() ? &device(index)
                                                                                         : nullptr;
  }

  std::optional<receipt> free(void* pointer, const call_site& site) override {
    std::optional<receipt> result;
    if (!detail::driver_usable()) return detail::note_late_free(pointer), result;
    if (!devices_.any([&](torch_device& on) { return (result = on.free(pointer, site)).has_value(); }))
      throw_unknown(pointer);
    return result;
  }

  void record_stream(const void* pointer, torch_stream stream) override {
    if (!detail::driver_usable()) return;
    // The tensor may lie over a CuPy array, on a device where PyTorch has none.
    pools_.for_each(memory_kind::device,
                    [&](framework_pool& pool) { device(pool.device()).record_stream(pointer, stream); });
  }

  std::optional<live_block> describe(const void* pointer) override {
    const auto [on, block] = find(pointer);
    if (on == nullptr) return std::nullopt;
    return live_block{
        on->pool().device(), block.entry.requested, {block.entry.pool, block.entry.stream}, block.site};
  }

  std::pair<void*, std::size_t> segment_around(const void* pointer) override {
    const auto [on, block] = locate(pointer);
    const pool_access& pool = on->pool().pool();
    extent span = on->pool().books().find_segment(block.address).first;
    if (pool.backing() == backing::plain &&
        !block.entry.in_arena) {  // Its segments are cut from allocations.
      const detail::context_scope scope{pool.service().context()};
      span = detail::allocation_around(block.address);
    }
    return {pointer_to(span.base), span.size};
  }

  void empty_cache(pool_id only) override {
    if (!may_wait_for_devices()) return;
    pools_.for_each(memory_kind::device, [&](framework_pool& pool) {
      torch_device& on = device(pool.device());
      only == no_private_pool ? on.trim_to(0) : static_cast<void>(on.pools().release_unused(only));
      pool.trim_host_pages();
    });
  }

  /// One device after another. Returns the bytes of those tags that cannot sleep.
  std::size_t sleep(const tag_choice& tags, contents what) {
    std::size_t awake = 0;
    detail::require_driver_usable();
    pools_.for_each(memory_kind::device,
                    [&](framework_pool& pool) { awake += device(pool.device()).sleep(tags, what); });
    return awake;
  }

  void wake(const tag_choice& tags, backups afterwards) {
    detail::require_driver_usable();
    pools_.for_each(memory_kind::device,
                    [&](framework_pool& pool) { device(pool.device()).wake(tags, afterwards); });
  }

  shared_block share(const void* pointer) override {
    const auto [on, block] = locate(pointer);
    const pool_access& pool = on->pool().pool();
    if (on->pool().books().find_segment(block.address).second.fixed || pool.backing() == backing::plain) {
      const detail::context_scope scope{pool.service().context()};
      const detail::exported_allocation whole = detail::export_allocation(address_of(pointer));
      return share_as(whole.handle, address_of(pointer) - whole.base);
    }
    const detail::page_map* const pages = on->pages_at(block.address);
    if (pages == nullptr || !pages->is_shareable())
      throw std::runtime_error{"cupool: cannot share this CUDA tensor: " + why_not_shareable(pool)};
    std::vector<detail::placed_page> under = pages->pages_under({block.address, block.entry.size});
    const std::size_t offset = address_of(pointer) - under.front().span.base;
    return share_as(sender_.offer(pool, std::move(under)), offset);
  }

  std::shared_ptr<void> open_shared(const std::vector<char>& handle, int device) override {
    const std::optional<pages_handle> parsed = pages_handle::parse(handle);
    if (!parsed) return nullptr;
    detail::load_driver();
    return receiver_.open(*parsed, device);
  }

  void let_peer_in(int index, int peer) override { device(index).let_peer_in(peer); }

  receipt allocate_pinned(const request& wanted) override {
    detail::require_driver_usable();
    const int index = wanted.stream.device;
    pinned_tensors& near = pinned_.get(index, [&] {
      return std::make_unique<pinned_tensors>(pools_.get(memory_kind::pinned, index), shared_.contexts);
    });
    const std::int64_t before = near.pool.books().read_totals().reserved.current;
    receipt result = near.tensors.allocate_sync(wanted);
    result.grew = static_cast<std::int64_t>(result.reserved_bytes) > before;
    if (wanted.stream.handle != nullptr && stream_scope{shared_.contexts, wanted.stream}.may_capture())
      record_pinned(result.pointer, wanted.stream);
    return result;
  }

  void free_pinned(void* pointer, const call_site& site) override {
    const auto free_in = [&](pinned_tensors& near) {
      const std::optional<inventory::freed_block> freed =
          near.pool.books().begin_free(address_of(pointer), site);
      if (freed) near.tensors.free(pointer, freed->entry);
      return freed.has_value();
    };
    if (!detail::driver_usable()) return detail::note_late_free(pointer);
    if (!pinned_.any(free_in)) throw_unknown(pointer);
  }

  bool record_pinned(const void* pointer, torch_stream stream) override {
    return detail::driver_usable() && pinned_.any([&](pinned_tensors& near) {
      const auto found = near.pool.books().find_block(address_of(pointer), stream.handle);
      if (found) near.tensors.record_stream(*found, stream);
      return found.has_value();
    });
  }

  void empty_pinned_cache() override {
    if (!may_wait_for_devices()) return;
    pools_.for_each(memory_kind::pinned, [&](framework_pool& pool) {
      shared_.unless_capturing(pool.device(), [&] {
        if (pinned_tensors* const near = pinned_.find(pool.device())) near->tensors.reclaim();
        pool.trim_to(0);
      });
    });
  }

  std::vector<memory_books*> pinned_books() override {
    std::vector<memory_books*> all;
    if (!detail::driver_usable()) return all;
    pinned_.for_each([&](pinned_tensors& near) {
      near.tensors.settle();
      all.push_back(&near.books);
    });
    return all;
  }

 private:
  struct pinned_tensors {
    pinned_tensors(framework_pool& of, primary_contexts& contexts)
        : pool{of}, tensors{of, contexts}, books{of} {}

    framework_pool& pool;
    cached_tensors tensors;
    cache_books books;
  };

  [[noreturn]] static void throw_unknown(const void* pointer) {
    throw std::runtime_error{"cupool: invalid pointer " + detail::readable_address(pointer) +
                             ": it is not a live block of this allocator"};
  }

  template <class Handle>
  static shared_block share_as(const Handle& handle, std::size_t offset) {
    const std::string_view bytes = bytes_of(handle);
    return {{bytes.begin(), bytes.end()}, static_cast<std::ptrdiff_t>(offset)};
  }

  static std::string why_not_shareable(const pool_access& pool) {
    if (pool.backing() != backing::pages)
      return "the pool's backing is driver_pool, which CUPOOL_BACKING, CUPOOL_CACHE=0, compute-sanitizer or "
             "the GPU has chosen; allocate the tensor in a torch.cuda.MemPool, or set CUPOOL_BACKING=plain";
    return "this GPU cannot share pages; allocate the tensor in a torch.cuda.MemPool";
  }

  using located_block = std::pair<torch_device*, inventory::found_block>;

  /// The device is null unless `pointer` is in a live block.
  located_block find(const void* pointer) {
    located_block result{};
    if (!detail::driver_usable()) return result;
    devices_.any([&](torch_device& on) {
      const auto block = on.pool().books().find_block(address_of(pointer));
      if (block) result = {&on, *block};
      return block.has_value();
    });
    return result;
  }

  located_block locate(const void* pointer) {
    located_block result = find(pointer);
    if (result.first == nullptr) throw_unknown(pointer);
    return result;
  }

  /// Also ends the routes of failed captures, which would hold off every wait.
  bool may_wait_for_devices() {
    return detail::driver_usable() &&
           !devices_.any([](torch_device& on) { return on.pools().is_capturing(); });
  }

  pool_table& pools_;
  engine_state shared_;
  per_device<torch_device> devices_;
  per_device<pinned_tensors> pinned_;
  tensor_sender sender_;
  tensor_receiver receiver_{shared_.contexts};
};

}  // namespace cupool::python
