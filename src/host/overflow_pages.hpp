// The pages of blocks that did not fit: device pages as far as they go, and host pages on top.
#pragma once

#include "../backing/page_map.hpp"
#include "../engine/block_cache.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Thread-safe. A host page takes ten times as long to create as to fill, so it keeps those that become free.
class overflow_pages final : public overflow_mapper {
 public:
  /// The limit on all its host pages, free ones included.
  std::atomic<std::size_t> most_bytes{0};
  /// If there is one, it hears of each segment that gets host pages.
  std::atomic<void (*)()> listener{nullptr};

  overflow_pages(page_map& pages, service_context& service) noexcept : pages_{pages}, service_{service} {}

  mapped map(std::size_t bytes, std::size_t room) override CUPOOL_UNLOCKED {
    return map_in(pages_, bytes, room);
  }

  std::size_t move_to_device(std::uintptr_t address, std::size_t room) override CUPOOL_UNLOCKED {
    return move_in(pages_, address, room);
  }

  // The same in any map of the pool's device.

  mapped map_in(page_map& target, std::size_t bytes, std::size_t room) CUPOOL_UNLOCKED {
    const context_scope scope{service_.context()};
    if (bytes - room > most_bytes) return {};
    page_order order;
    order.given = device_pages(target, room);
    const std::size_t on_host = bytes - order.bytes();
    if (!add_host_pages(order.given, on_host)) return {};
    const std::uintptr_t base = target.addresses.claim_there_or_anywhere({0, bytes});
    if (base == 0 || !target.fill(base, order)) return {};
    if (void (*const hear)() = listener; hear != nullptr && on_host != 0) hear();
    return {base, on_host};
  }

  /// One page, through a second address.
  std::size_t move_in(page_map& target, std::uintptr_t address, std::size_t room) CUPOOL_UNLOCKED {
    const extent old = target.page_at(address);
    const shared_page on_host = target.pages_under(old).front().memory.lock();
    if (old.size > room || !on_host->try_seal()) return 0;
    const std::unique_ptr<page, void (*)(page*)> sealed{on_host.get(), [](page* one) { one->unseal(); }};
    const context_scope scope{service_.context()};
    CUstream stream = service_.stream();
    const extent fresh{target.addresses.claim_there_or_anywhere({0, old.size}), old.size};
    if (fresh.base == 0 || !target.fill(fresh.base, {{}, old.size, old.size})) return 0;
    const auto unmap = [&](page_map* from) {
      if (!try_synchronize(stream)) try_synchronize(stream);
      from->unmap(fresh);
    };
    const std::unique_ptr<page_map, decltype(unmap)> at_return{&target, unmap};
    copy_on(stream, fresh.base, old.base, old.size);
    synchronize(stream);
    const page_map::replacement outcome = target.replace(old, fresh);
    if (outcome == page_map::replacement::left_unmapped)
      throw cuda_error{cudaErrorUnknown,
                       "cupool: the driver has left a part of an overflowed block unmapped"};
    return outcome == page_map::replacement::done ? old.size : 0;
  }

  /// Gives the system the free ones.
  void trim() noexcept CUPOOL_UNLOCKED {
    const mutex_lock lock{mutex_};
    release_free(SIZE_MAX);
  }

 private:
  /// Mapping costs by the page. With just two sizes, any free host page can serve the next block.
  static constexpr std::size_t large_page = 32 * mebibyte, small_page = zone;

  /// If there is no room, the result is null.
  template <class Create>
  static shared_page try_to(Create create) {
    try {
      return create();
    } catch (const cuda_error& error) {
      if (error.code() != cudaErrorMemoryAllocation) throw;
      return nullptr;
    }
  }

  /// Up to `bytes`. A full card keeps one page's worth, for page tables and for kernels that are yet to load.
  static std::vector<shared_page> device_pages(page_map& target, std::size_t bytes) CUPOOL_UNLOCKED {
    std::vector<shared_page> made;
    for (std::size_t left = bytes; left != 0; left -= made.back()->size) {
      shared_page next = try_to([&] { return target.create_on_device(std::min(left, large_page)); });
      if (!next) {
        if (!made.empty()) made.pop_back();
        break;
      }
      made.push_back(std::move(next));
    }
    return made;
  }

  static bool is_free(const shared_page& one) noexcept { return one.use_count() == 1; }

  /// False if the limit or the host has no room.
  bool add_host_pages(std::vector<shared_page>& to, std::size_t bytes) CUPOOL_UNLOCKED {
    const mutex_lock lock{mutex_};
    for (const std::size_t size : {large_page, small_page}) {
      for (const shared_page& one : all_) {
        if (one->size != size || size > bytes || !is_free(one)) continue;
        to.push_back(one);
        bytes -= size;
      }
    }
    if (bytes == 0) return true;
    const auto excess = [&] { return saturating_minus(pages_.host_bytes() + bytes, most_bytes); };
    release_free(excess());
    if (excess() != 0 || bytes > host_room() || !has_host_pages(service_.device())) return false;
    for (; bytes != 0; bytes -= to.back()->size) {
      shared_page made =
          try_to([&] { return pages_.create_on_host(bytes >= large_page ? large_page : small_page); });
      if (!made) return false;
      to.push_back(all_.emplace_back(std::move(made)));
    }
    return true;
  }

  void release_free(std::size_t enough) noexcept CUPOOL_REQUIRES(mutex_) {
    for (shared_page& one : all_) {
      if (enough != 0 && is_free(one)) enough = saturating_minus(enough, std::exchange(one, nullptr)->size);
    }
    all_.erase(std::remove(all_.begin(), all_.end(), nullptr), all_.end());
  }

  page_map& pages_;
  service_context& service_;
  mutex mutex_;  ///< Held during the driver's calls.
  std::vector<shared_page> all_ CUPOOL_GUARDED_BY(mutex_);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
