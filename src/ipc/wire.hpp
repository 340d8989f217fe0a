// The bytes that cross between processes, and every check that needs only those bytes. docs/protocol.md is
// the specification. Nothing here knows about sockets or CUDA.
#pragma once

#include <cupool/detail/base/extent.hpp>
#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/ipc/error.hpp>
#include <cupool/ipc/limits.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

using namespace cupool::detail;

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the records below are copied to the wire as is");

inline constexpr std::uint16_t protocol_version = 1;
inline constexpr std::uint32_t message_magic = 0x4d505543;  // "CUPM"
inline constexpr std::uint32_t pool_magic = 0x50505543;     // "CUPP"
inline constexpr std::uint32_t block_magic = 0x42505543;    // "CUPB"

inline constexpr std::uint32_t slot_count = max_outstanding;

using uuid = std::array<unsigned char, 16>;
using driver_bytes = std::array<unsigned char, 64>;

enum class handle_kind : std::uint8_t { none, descriptor, fabric };

struct pool_record {
  std::uint32_t magic;
  std::uint16_t version;
  memory_kind memory;
  handle_kind handle;
  uuid id;      ///< Random; the same in every export of one pool.
  uuid device;  ///< Of a device pool.
  std::int32_t numa_node;
  std::uint32_t reserved;
  driver_bytes fabric;
};

struct block_record {
  std::uint32_t magic;
  std::uint16_t version;
  std::uint16_t reserved;
  uuid pool;
  std::uint64_t segment;
  std::uint64_t segment_size;
  std::uint64_t offset;
  std::uint64_t size;  ///< Zero for the null block, which has no segment.
  driver_bytes driver;
  std::uint64_t checksum;  ///< Of `driver`, which only the driver can read, and which it takes on trust.
};

enum class message_type : std::uint16_t {
  none = 0,
  buffer = 1,
  // The next four travel on a link's lifeline, and the others on the channel.
  attached = 2,      ///< To the sender, before the first buffer is used.
  closed = 3,        ///< Buffers from this sequence number on will never be received, or sent.
  unmap = 4,         ///< To the receiver: this grant ends.
  unmapped = 5,      ///< The answer.
  pages = 6,         ///< Opens a grant for each of some pages.
  paged_buffer = 7,  ///< A buffer that lies on such pages. Its block record has its address as the offset.
};

inline constexpr std::uint32_t opens_link = 1;   ///< The lifeline's and the board's descriptors come along.
inline constexpr std::uint32_t opens_grant = 2;  ///< The pool's descriptor comes along.

struct message_header {
  std::uint32_t magic;
  std::uint16_t version;
  message_type type;
  std::uint32_t length;  ///< Of the whole message.
  std::uint32_t flags;
};

struct control_message {
  message_header header;
  std::uint64_t value;
};

/// Followed by the user's metadata.
struct buffer_message {
  message_header header;
  std::uint64_t sequence;
  std::uint64_t grant;
  std::uint32_t slot;
  std::uint32_t ticket;
  pool_record pool;
  block_record block;
};

/// Followed by its page records.
struct pages_message {
  message_header header;
  std::uint64_t sequence;
  pool_record pool;
};

struct page_record {
  std::uint64_t grant;
  std::uint64_t address;  ///< In the sender.
  std::uint64_t size;

  [[nodiscard]] extent span() const noexcept { return {address, size}; }
};

/// Each brings a descriptor, and a process may have few to spare.
inline constexpr std::size_t most_pages_in_message = 16;
/// The grants of pages count up from here, in the order of their messages. Those of segments stay below.
inline constexpr std::uint64_t first_page_grant = std::uint64_t{1} << 63;
/// No address or size reaches this, so that their sums cannot overflow.
inline constexpr std::uint64_t address_limit = std::uint64_t{1} << 62;

static_assert(sizeof(pages_message) == 136 && sizeof(page_record) == 24);
static_assert(sizeof(pool_record) == 112 && sizeof(block_record) == 128);
static_assert(sizeof(control_message) == 24 && sizeof(buffer_message) == 280);
static_assert(std::has_unique_object_representations_v<buffer_message> &&
                  std::has_unique_object_representations_v<pages_message>,
              "padding would leak stack bytes");

inline constexpr std::size_t message_limit = sizeof(buffer_message) + max_metadata_size;

/// FNV-1a.
inline std::uint64_t checksum_of(const driver_bytes& bytes) noexcept {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const unsigned char byte : bytes) hash = (hash ^ byte) * 0x100000001b3;
  return hash;
}

inline message_header make_header(message_type type, std::size_t length, std::uint32_t flags = 0) noexcept {
  return {message_magic, protocol_version, type, static_cast<std::uint32_t>(length), flags};
}

inline control_message make_control(message_type type, std::uint64_t value) noexcept {
  return {make_header(type, sizeof(control_message)), value};
}

inline block_record make_null_block(const uuid& pool) noexcept {
  block_record block{};
  block.magic = block_magic;
  block.version = protocol_version;
  block.pool = pool;
  block.checksum = checksum_of(block.driver);
  return block;
}

inline block_record make_paged_block(const uuid& pool, extent span) noexcept {
  block_record block = make_null_block(pool);
  block.offset = span.base;
  block.size = span.size;
  return block;
}

template <class Record>
std::string_view bytes_of(const Record& record) noexcept {
  return {reinterpret_cast<const char*>(&record), sizeof record};
}

inline void expect(bool condition, const char* otherwise) {
  if (!condition) throw error{errc::malformed_message, std::string{"malformed message: "} + otherwise};
}

inline void check_version(std::uint16_t version) {
  if (version == protocol_version) return;
  throw error{errc::unknown_version, "the peer uses sharing protocol " + std::to_string(version) +
                                         ", and this process uses " + std::to_string(protocol_version)};
}

inline void check(const pool_record& pool) {
  expect(pool.magic == pool_magic, "it does not describe a pool");
  check_version(pool.version);
  expect(pool.reserved == 0, "a reserved field of the pool is set");
  expect(pool.id != uuid{}, "the pool has no id");
  if (pool.memory == memory_kind::device) {
    expect(pool.device != uuid{} && pool.numa_node == -1, "a device pool must name a GPU and no NUMA node");
  } else {
    expect(pool.memory == memory_kind::pinned, "unknown kind of memory");
    expect(pool.device == uuid{} && pool.numa_node >= 0, "a pinned pool must name a NUMA node and no GPU");
  }
  if (pool.handle != handle_kind::fabric) {
    expect(pool.handle == handle_kind::descriptor, "unknown kind of pool handle");
    expect(pool.fabric == driver_bytes{}, "the pool has two kinds of handle");
  }
}

inline void check(const block_record& block) {
  expect(block.magic == block_magic, "it does not describe a block");
  check_version(block.version);
  expect(block.reserved == 0, "a reserved field of the block is set");
  expect(block.checksum == checksum_of(block.driver), "the block's checksum is wrong");
  if (block.segment_size > max_block_size) {
    throw error{errc::out_of_bounds, "a segment of " + std::to_string(block.segment_size) +
                                         " bytes passes the limit of " + std::to_string(max_block_size)};
  }
  if (block.offset > block.segment_size || block.size > block.segment_size - block.offset) {
    throw error{errc::out_of_bounds, std::to_string(block.size) + " bytes at offset " +
                                         std::to_string(block.offset) + " do not fit a segment of " +
                                         std::to_string(block.segment_size)};
  }
  expect(block.size != 0 || (block.segment == 0 && block.segment_size == 0), "a null block has a segment");
}

inline void check_addresses(extent span) {
  if (span.size != 0 && span.base < address_limit && span.size < address_limit - span.base) return;
  throw error{errc::out_of_bounds, "no memory has " + std::to_string(span.size) + " bytes at address " +
                                       std::to_string(span.base)};
}

template <class Record>
Record read_record(std::string_view bytes) {
  if (bytes.size() < sizeof(Record)) {
    throw error{errc::short_message, "a message ends after " + std::to_string(bytes.size()) +
                                         " bytes, and needs at least " + std::to_string(sizeof(Record))};
  }
  Record record;
  bytes.copy(reinterpret_cast<char*>(&record), sizeof record);
  return record;
}

/// The version is checked before any size, since another version may have other sizes.
inline message_header decode_header(std::string_view bytes) {
  const auto header = read_record<message_header>(bytes);
  expect(header.magic == message_magic, "the peer does not speak cupool's protocol");
  check_version(header.version);
  if (bytes.size() > message_limit) {
    throw error{errc::long_message,
                "a message passes the limit of " + std::to_string(message_limit) + " bytes"};
  }
  if (header.length > bytes.size()) {
    throw error{errc::short_message, "a message ends after " + std::to_string(bytes.size()) + " of its " +
                                         std::to_string(header.length) + " bytes"};
  }
  expect(header.length == bytes.size(), "it is longer than its header says");
  return header;
}

inline void check_descriptors(std::size_t came, std::size_t needed) {
  if (came < needed) {
    throw error{errc::missing_descriptor,
                "a message came with " + std::to_string(came) + " of its " + std::to_string(needed) +
                    " descriptors: the peer left some out, or this process has too many open files"};
  }
  expect(came == needed, "it came with descriptors that it does not announce");
}

/// How many of a channel message's descriptors are its link's. They come first.
inline std::size_t link_descriptors(const message_header& header) noexcept {
  return (header.flags & opens_link) != 0 ? 2 : 0;
}

/// What holds for every message on a channel.
template <class Message>
void check_start(const Message& message) {
  check(message.pool);
  expect(message.pool.handle == handle_kind::descriptor, "a channel carries no fabric handles");
  expect((link_descriptors(message.header) != 0) == (message.sequence == 0),
         "the first message, and no other, must open the link");
}

inline bool is_on_pages(const buffer_message& message) noexcept {
  return message.header.type == message_type::paged_buffer;
}

struct decoded_buffer {
  buffer_message message;
  std::string_view metadata;
};

/// `descriptors` is how many came with the bytes.
inline decoded_buffer decode_buffer(std::string_view bytes, std::size_t descriptors) {
  const message_header header = decode_header(bytes);
  expect(header.type == message_type::buffer || header.type == message_type::paged_buffer,
         "a channel carries only buffers and pages");
  expect((header.flags & ~(opens_link | opens_grant)) == 0, "unknown flags");

  const auto message = read_record<buffer_message>(bytes);
  const block_record& block = message.block;
  check_start(message);
  if (is_on_pages(message)) {
    expect(message.grant == 0 &&
               bytes_of(block) == bytes_of(make_paged_block(block.pool, {block.offset, block.size})),
           "a block on pages has a segment");
    expect(message.pool.memory == memory_kind::device, "only device memory has pages");
    check_addresses({block.offset, block.size});
  } else {
    check(block);
    expect((message.grant == 0) == (block.size == 0), "all blocks but the null block need a grant");
    expect(message.grant < first_page_grant, "its grant is a page's");
  }
  const bool grants = (header.flags & opens_grant) != 0;
  expect(block.pool == message.pool.id, "the block belongs to another pool");
  expect(message.slot < slot_count, "the slot is not on the board");
  expect(!grants || message.grant != 0, "it opens no grant, but says so");
  check_descriptors(descriptors, link_descriptors(header) + (grants ? 1 : 0));
  return {message, bytes.substr(sizeof message)};
}

struct decoded_pages {
  pages_message message;
  std::vector<page_record> pages;
};

inline decoded_pages decode_pages(std::string_view bytes, std::size_t descriptors) {
  const message_header header = decode_header(bytes);
  expect(header.type == message_type::pages, "it has no pages");
  expect((header.flags & ~opens_link) == 0, "unknown flags");

  decoded_pages result{read_record<pages_message>(bytes), {}};
  check_start(result.message);
  expect(result.message.pool.memory == memory_kind::device, "only device memory has pages");
  for (std::size_t at = sizeof result.message; at < bytes.size(); at += sizeof(page_record)) {
    const page_record& page = result.pages.emplace_back(read_record<page_record>(bytes.substr(at)));
    check_addresses(page.span());
    expect(page.address % zone == 0 && page.size % zone == 0, "a page is not aligned");
    expect(page.grant >= first_page_grant, "a page's grant is a segment's");
  }
  expect(!result.pages.empty() && result.pages.size() <= most_pages_in_message,
         "it has no pages, or too many");
  check_descriptors(descriptors, link_descriptors(header) + result.pages.size());
  return result;
}

inline control_message decode_control(std::string_view bytes, std::size_t descriptors) {
  const message_header header = decode_header(bytes);
  const auto message = read_record<control_message>(bytes);
  const bool attached = header.type == message_type::attached;
  expect(header.type >= message_type::attached && header.type <= message_type::unmapped, "unknown type");
  expect(bytes.size() == sizeof message && header.flags == 0, "a control message has extra content");
  expect(!attached || message.value == 0, "a reserved field is set");
  expect(descriptors <= (attached ? 1U : 0U), "it came with descriptors that it does not announce");
  return message;
}

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
