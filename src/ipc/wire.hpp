// The bytes that cross between processes, and every check that needs only those bytes. docs/protocol.md is
// the specification. Nothing here knows about sockets or CUDA.
#pragma once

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
  buffer = 1,    ///< On the channel. The others travel on a link's lifeline.
  attached = 2,  ///< To the sender, before the first buffer is used.
  closed = 3,    ///< Buffers from this sequence number on will never be received, or sent.
  unmap = 4,     ///< To the receiver: this grant ends.
  unmapped = 5,  ///< The answer.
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

static_assert(sizeof(pool_record) == 112 && sizeof(block_record) == 128);
static_assert(sizeof(control_message) == 24 && sizeof(buffer_message) == 280);
static_assert(std::has_unique_object_representations_v<buffer_message>, "padding would leak stack bytes");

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

struct decoded_buffer {
  buffer_message message;
  std::string_view metadata;
};

/// `descriptors` is how many came with the bytes.
inline decoded_buffer decode_buffer(std::string_view bytes, std::size_t descriptors) {
  const message_header header = decode_header(bytes);
  expect(header.type == message_type::buffer, "a channel carries only buffers");
  expect((header.flags & ~(opens_link | opens_grant)) == 0, "unknown flags");

  const auto message = read_record<buffer_message>(bytes);
  check(message.pool);
  check(message.block);
  const bool first = (header.flags & opens_link) != 0;
  const bool grants = (header.flags & opens_grant) != 0;
  expect(message.pool.handle == handle_kind::descriptor, "a channel carries no fabric handles");
  expect(message.block.pool == message.pool.id, "the block belongs to another pool");
  expect(message.slot < slot_count, "the slot is not on the board");
  expect(first == (message.sequence == 0), "the first message, and no other, must open the link");
  expect((message.grant == 0) == (message.block.size == 0), "all blocks but the null block need a grant");
  expect(!grants || message.grant != 0, "it opens no grant, but says so");

  const std::size_t needed = (first ? 2 : 0) + (grants ? 1 : 0);
  if (descriptors < needed) {
    throw error{errc::missing_descriptor,
                "a message came with " + std::to_string(descriptors) + " of its " + std::to_string(needed) +
                    " descriptors: the peer left some out, or this process has too many open files"};
  }
  expect(descriptors == needed, "it came with descriptors that it does not announce");
  return {message, bytes.substr(sizeof message)};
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
