// The pools and segments that this process has imported. The driver does not count imports: a second one of a
// device block gives the same pointer for one free, and of a pinned block fails. So all of them, from any
// channel or handle, go through one counted table.
#pragma once

#include <algorithm>
#include <map>
#include <mutex>
#include <string>
#include <vector>

#include "../driver/native_pool.hpp"
#include "duplicates.hpp"
#include "exports.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

/// A broken context makes cleaning up both impossible and needless.
template <class Calls>
void clean_up_in(service_context& service, Calls calls) noexcept try {
  const driver_scope scope{service};
  calls();
} catch (const std::exception&) {
  return;
}

/// As nvidia-smi and CUDA_VISIBLE_DEVICES spell it.
inline std::string gpu_name(const uuid& id) {
  std::string name = "GPU";
  for (std::size_t i = 0; i < id.size(); ++i) {
    if (i == 0 || i == 4 || i == 6 || i == 8 || i == 10) name += '-';
    name += "0123456789abcdef"[id[i] >> 4];
    name += "0123456789abcdef"[id[i] & 15];
  }
  return name;
}

/// -1 for pinned memory, and for a GPU on another node, which a fabric handle can name.
inline int find_device(const pool_record& record) {
  if (record.memory != memory_kind::device) return -1;
  for (int device = device_count(); device-- > 0;) {
    if (uuid_of(device) == record.device) return device;
  }
  if (record.handle == handle_kind::fabric) return -1;
  throw error{errc::device_not_visible,
              "the memory is on " + gpu_name(record.device) +
                  ", which this process cannot see: add it to CUDA_VISIBLE_DEVICES"};
}

struct import_table {
  static constexpr const char* process_wide_name = "imports";

  struct segment_entry {
    CUdeviceptr base = 0;
    std::size_t size = 0;  ///< As the driver mapped it.
    std::size_t users = 0;
  };

  struct pool_entry {
    pool_entry(const pool_record& described, int on_device, int user)
        : record{described}, device{on_device}, service{user} {}

    const pool_record record;
    const int device;  ///< As `find_device` gives it.
    service_context service;
    CUmemoryPool native = nullptr;
    std::size_t users = 0;
    std::vector<int> granted;
    std::map<std::uint64_t, segment_entry> segments;
  };

  std::mutex mutex;
  std::map<uuid, pool_entry> pools;
};

inline import_table& imports() noexcept { return process_wide<import_table>(); }

/// One count on an imported pool.
class pool_import {
 public:
  /// `record` has passed `check`. `fd` stays the caller's.
  pool_import(const pool_record& record, int fd) {
    const std::lock_guard lock{imports().mutex};
    auto found = imports().pools.find(record.id);
    if (found == imports().pools.end()) found = import(record, fd);
    entry_ = &found->second;
    expect(entry_->record.device == record.device && entry_->record.numa_node == record.numa_node,
           "the pool was described differently before");
    ++entry_->users;
  }

  pool_import(const pool_import&) = delete;
  pool_import& operator=(const pool_import&) = delete;

  ~pool_import() {
    if (!driver_usable()) return;
    const std::lock_guard lock{imports().mutex};
    if (--entry_->users != 0) return;
    clean_up_in(entry_->service, [&] {
      // The next pool at this address would inherit the peers.
      for (const int peer : entry_->granted) {
        if (entry_->record.memory == memory_kind::device)
          try_set_access(entry_->native, peer, permission::denied);
      }
      destroy_pool(entry_->native);
    });
    imports().pools.erase(uuid{entry_->record.id});
  }

  const pool_record& record() const noexcept { return entry_->record; }
  int device() const noexcept { return entry_->device; }

  /// Access does not travel with a pool: an imported one starts with its own device or the CPU alone.
  void enable_access_from(int device) const {
    require_driver_usable();
    if (device >= 0 && device == entry_->device) return;
    const std::lock_guard lock{imports().mutex};
    if (std::count(entry_->granted.begin(), entry_->granted.end(), device) != 0) return;
    const driver_scope scope{entry_->service};
    const std::string action = "enable access from device " + std::to_string(device);
    require_device(device, action);
    const location place = entry_->record.memory == memory_kind::pinned
                               ? location::numa(entry_->record.numa_node)
                           : entry_->device >= 0 ? location::device(entry_->device)
                                                 : location::none();
    require_reachable_from(device, entry_->record.memory, place, action);
    set_access(entry_->native, device, permission::granted);
    entry_->granted.push_back(device);
  }

 private:
  friend class segment_import;

  static std::map<uuid, import_table::pool_entry>::iterator import(const pool_record& record, int fd) {
    const bool fabric = record.handle == handle_kind::fabric;
    const int device = find_device(record);
    const int user = current_context().handle != nullptr ? current_device() : std::max(device, 0);
    if (fabric && device_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, user) == 0) {
      throw error{errc::unsupported, "device " + std::to_string(user) + " does not support fabric handles"};
    }
    if (fabric) require_imex_channel("import");
    const auto entry = imports().pools.try_emplace(record.id, record, device, user).first;
    try {
      const driver_scope scope{entry->second.service};
      const auto handle = read_record<CUmemFabricHandle>(bytes_of(record.fabric));
      if (!fabric) {
        const duplicates_closed_on_exec marked{fd};
        entry->second.native = import_pool_descriptor(fd);
      } else if (const CUresult result = try_import_pool_fabric(handle, entry->second.native)) {
        throw error{errc::unsupported, "cannot import a fabric handle (" + error_name(result) +
                                           "): both processes need access to the same IMEX channel"};
      }
    } catch (...) {
      imports().pools.erase(entry);
      throw;
    }
    return entry;
  }

  import_table::pool_entry* entry_;
};

/// One count on an imported segment. No work may still use the segment when the last one goes.
class segment_import {
 public:
  /// `block` has passed `check`, and is not the null block.
  segment_import(std::shared_ptr<const pool_import> pool, const block_record& block)
      : pool_{std::move(pool)}, id_{block.segment} {
    import_table::pool_entry& owner = *pool_->entry_;
    const std::lock_guard lock{imports().mutex};
    entry_ = &owner.segments[id_];
    ++entry_->users;
    try {
      if (entry_->base == 0) map(owner, block);
    } catch (...) {
      drop();
      throw;
    }
  }

  segment_import(const segment_import&) = delete;
  segment_import& operator=(const segment_import&) = delete;

  ~segment_import() {
    if (!driver_usable()) return;
    const std::lock_guard lock{imports().mutex};
    drop();
  }

  const pool_import& pool() const noexcept { return *pool_; }

  /// The block's address, if it lies in what was really mapped.
  void* locate(const block_record& block) const {
    expect(block.pool == pool_->record().id && block.segment == id_, "the block belongs to another segment");
    if (block.offset + block.size > entry_->size || block.segment_size > round_up(entry_->size, granule)) {
      throw error{errc::out_of_bounds, "a block claims " + std::to_string(block.size) + " bytes at offset " +
                                           std::to_string(block.offset) + " of " +
                                           std::to_string(block.segment_size) + ", but only " +
                                           std::to_string(entry_->size) + " were mapped"};
    }
    return reinterpret_cast<void*>(entry_->base + block.offset);
  }

 private:
  void map(import_table::pool_entry& owner, const block_record& block) {
    const driver_scope scope{owner.service};
    const CUdeviceptr base =
        import_allocation(owner.native, read_record<CUmemPoolPtrExportData>(bytes_of(block.driver)));
    for (const auto& other : owner.segments) expect(other.second.base != base, "one segment has two ids");
    entry_->base = base;

    entry_->size = allocation_size(base);
    // Another node's GPU has no number here to compare with.
    if (owner.record.memory == memory_kind::device && owner.device < 0) return;
    expect(allocation_device(base) == owner.device, "the memory is not where the pool's description says");
  }

  void drop() noexcept {
    if (--entry_->users != 0) return;
    if (entry_->base != 0) clean_up_in(pool_->entry_->service, [&] { free_imported(entry_->base); });
    pool_->entry_->segments.erase(id_);
  }

  std::shared_ptr<const pool_import> pool_;
  std::uint64_t id_;
  import_table::segment_entry* entry_;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
