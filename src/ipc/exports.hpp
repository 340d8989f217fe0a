// Describing this process's pools and segments to others.
#pragma once

#include <cstring>
#include <filesystem>
#include <optional>
#include <random>
#include <utility>

#include "../backing/page_map.hpp"
#include "../driver/sharing.hpp"
#include "../pool/access.hpp"
#include "socket.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

inline uuid uuid_of(int device) { return read_record<uuid>(bytes_of(device_uuid(device))); }

/// Tells this process's pools from all others.
struct process_nonce {
  static constexpr const char* process_wide_name = "nonce";

  process_nonce() {
    std::random_device source;
    value =
        read_record<uuid>(bytes_of(std::array<std::uint32_t, 4>{source(), source(), source(), source() | 1}));
  }

  uuid value;
};

inline uuid id_of(const pool_access& pool) {
  uuid id = process_wide<process_nonce>().value;
  for (std::size_t i = 0; i < sizeof pool.id(); ++i) id[i] ^= static_cast<unsigned char>(pool.id() >> 8 * i);
  return id;
}

inline bool offers(const pool_access& pool, cudaMemAllocationHandleType handle) noexcept {
  return (pool.settings().handle_types & handle) != 0;
}

inline void require_shareable(const pool_access& pool) {
  const char* const action = "share this pool";
  if (pool.settings().kind == memory_kind::managed)
    refuse(action, "managed memory cannot be shared between processes");
  if (pool.is_wrapped()) refuse(action, "it wraps someone else's cudaMemPool_t");
  if (pool.settings().handle_types == cudaMemHandleTypeNone) {
    refuse(action, "create it with allocation_handle_type = cudaMemHandleTypePosixFileDescriptor");
  }
}

/// A fabric handle is left empty.
inline pool_record describe(const pool_access& pool, handle_kind handle) {
  const bool on_device = pool.settings().kind == memory_kind::device;
  pool_record record{};
  record.magic = pool_magic;
  record.version = protocol_version;
  record.memory = pool.settings().kind;
  record.handle = handle;
  record.id = id_of(pool);
  record.device = on_device ? uuid_of(pool.place().id) : uuid{};
  record.numa_node = on_device ? -1 : pool.place().id;
  return record;
}

/// Checked here because a process crashes at exit once the driver itself has refused it a fabric handle.
inline void require_imex_channel(const std::string& action) {
  const char* const folder = imex_channel_folder();
  std::error_code absent;
  for (const auto& channel : std::filesystem::directory_iterator{folder, absent}) {
    if (::access(channel.path().c_str(), R_OK) == 0) return;
  }
  throw error{errc::unsupported, "cannot " + action + " a fabric handle: this user has no IMEX channel in " +
                                     folder + "; on one machine, use cudaMemHandleTypePosixFileDescriptor"};
}

inline driver_bytes export_fabric(const pool_access& pool) {
  require_imex_channel("export");
  CUmemFabricHandle handle{};
  if (const CUresult result = try_export_pool_fabric(pool.get(), handle)) {
    throw error{errc::unsupported, "cannot export a fabric handle (" + error_name(result) +
                                       "): it needs a GPU with fabric support and access to an IMEX channel"};
  }
  return read_record<driver_bytes>(bytes_of(handle));
}

/// Keeps a block from reuse, and its pool alive.
class lent_block {
 public:
  lent_block() = default;

  lent_block(const pool_access& pool, const void* pointer, std::size_t bytes)
      : lent_block{pool, {reinterpret_cast<std::uintptr_t>(pointer), bytes}, {}} {
    loan_ = pool.lend(pointer, bytes);
    if (pool.pages() != nullptr) pages_ = pool.pages()->pages_under(span_);
    mark_pages();
    if (!pages_.empty() || loan_.segment_size <= max_block_size) return;
    refuse("share memory from an allocation of " + std::to_string(loan_.segment_size) + " bytes",
           "importing one can crash the other process inside the driver; use backing::pages, or blocks of at "
           "most " +
               std::to_string(max_block_size) + " bytes");
  }

  /// With no loan, for pages that the caller keeps in place by other means.
  lent_block(const pool_access& pool, extent span, std::vector<placed_page> pages)
      : pool_{pool}, span_{span}, pages_{std::move(pages)} {}

  lent_block(lent_block&& other) noexcept { *this = std::move(other); }
  lent_block& operator=(lent_block&& other) noexcept {
    std::swap(loan_, other.loan_);
    std::swap(pool_, other.pool_);
    std::swap(span_, other.span_);
    std::swap(pages_, other.pages_);
    std::swap(marks_, other.marks_);
    return *this;
  }
  ~lent_block() {
    if (has_loan()) pool_->end_loan(loan_);
  }

  explicit operator bool() const noexcept { return pool_.has_value(); }
  bool has_loan() const noexcept { return loan_.item != nullptr; }
  const loan& terms() const noexcept { return loan_; }
  const pool_access& pool() const noexcept { return *pool_; }
  extent span() const noexcept { return span_; }
  /// Empty if it lies in a segment of the driver's pool.
  const std::vector<placed_page>& pages() const noexcept { return pages_; }

  /// A second loan of the same bytes, even if their owner has freed them.
  lent_block again() const {
    lent_block twin{*pool_, span_, pages_};
    twin.mark_pages();
    if (has_loan()) pool_->lend_again(loan_);
    twin.loan_ = loan_;
    return twin;
  }

  /// Describes the whole segment, since the driver exports no interior pointer. It refuses any pointer of a
  /// pool that has never been exported itself.
  block_record export_segment() const {
    CUmemPoolPtrExportData data{};
    if (!try_export_allocation(loan_.segment_base, data)) {
      if (offers(*pool_, cudaMemHandleTypePosixFileDescriptor)) {
        export_pool_descriptor(pool_->get());
      } else {
        export_fabric(*pool_);
      }
      export_allocation(loan_.segment_base, data);
    }
    block_record record = make_null_block(id_of(*pool_));
    record.segment = loan_.segment_id;
    record.segment_size = loan_.segment_size;
    record.driver = read_record<driver_bytes>(bytes_of(data));
    record.checksum = checksum_of(record.driver);
    return record;
  }

  block_record within(block_record segment) const noexcept {
    segment.offset = span_.base - loan_.segment_base;
    segment.size = span_.size;
    return segment;
  }

 private:
  /// Keeps them from sleeping.
  void mark_pages() {
    marks_.reserve(pages_.size());
    for (const placed_page& place : pages_) {
      const shared_page memory = place.memory.lock();
      if (!memory || !marks_.emplace_back(memory->lend()))
        throw std::runtime_error{"its sender has freed it, or put it to sleep"};
    }
  }

  loan loan_{};
  std::optional<pool_access> pool_;
  extent span_;
  std::vector<placed_page> pages_;
  std::vector<std::shared_ptr<const void>> marks_;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
