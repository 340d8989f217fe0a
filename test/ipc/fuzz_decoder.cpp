// libFuzzer target for the protocol's decoders; ci/fuzz runs it. The first byte of an input is the number of
// descriptors, and the rest is the message.
#include "sample_messages.hpp"

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <string>

namespace {

using namespace cupool::ipc::detail;

void require(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

void decode_as_buffer(std::string_view bytes, std::size_t descriptors) {
  const auto [message, metadata] = decode_buffer(bytes, descriptors);
  const block_record& block = message.block;
  std::uint64_t end = 0;
  require(!__builtin_add_overflow(block.offset, block.size, &end) &&
              end <= (is_on_pages(message) ? address_limit : block.segment_size),
          "an accepted block lies inside its segment");
  require(block.segment_size <= cupool::ipc::max_block_size, "an accepted segment is safe to import");
  require(message.slot < slot_count, "an accepted slot is on the board");
  require(metadata.size() <= cupool::ipc::max_metadata_size, "accepted metadata is within the limit");
  require(descriptors == (message.sequence == 0 ? 2 : 0) + message.header.flags / opens_grant,
          "an accepted message has the descriptors that the receiver takes");
  require(std::string{bytes_of(message)}.append(metadata) == bytes, "decoding loses nothing");
}

void decode_as_pages(std::string_view bytes, std::size_t descriptors) {
  const decoded_pages arrived = decode_pages(bytes, descriptors);
  std::string again{bytes_of(arrived.message)};
  for (const page_record& page : arrived.pages) {
    require(page.address < page.span().end() && page.span().end() <= address_limit,
            "an accepted page has addresses");
    again += bytes_of(page);
  }
  require(descriptors == link_descriptors(arrived.message.header) + arrived.pages.size(),
          "each accepted page has a descriptor");
  require(again == bytes, "decoding loses nothing");
}

void decode_as_control(std::string_view bytes, std::size_t descriptors) {
  const control_message message = decode_control(bytes, descriptors);
  require(bytes_of(make_control(message.header.type, message.value)) == bytes,
          "a control message has one encoding");
}

/// Mutation alone would seldom get past the length and the checksum.
std::string repaired(std::string_view bytes) {
  auto message = read_record<buffer_message>(bytes);
  message.header.length = static_cast<std::uint32_t>(bytes.size());
  message.block.checksum = checksum_of(message.block.driver);
  return std::string{bytes_of(message)}.append(bytes.substr(sizeof message));
}

/// Any other exception ends the run.
template <class Decode>
void accepts_or_refuses(Decode decode) {
  try {
    decode();
  } catch (const cupool::ipc::error& refusal) {
    require(std::string_view{refusal.what()}.size() > 16, "a refusal gives its reason");
  }
}

void write_seeds(const std::string& folder) {
  int count = 0;
  const auto write = [&](char descriptors, std::string_view bytes, std::string_view metadata = {}) {
    std::ofstream{folder + "/seed-" + std::to_string(count++)} << descriptors << bytes << metadata;
  };
  buffer_message message = cupool::test::sample_message();
  write(3, bytes_of(message));
  message.header = make_header(message_type::buffer, message_limit);
  message.sequence = 1;
  message.pool.memory = memory_kind::pinned;
  message.pool.device = {};
  message.pool.numa_node = 0;
  write(0, bytes_of(message), std::string(cupool::ipc::max_metadata_size, 'm'));
  message.header.length = sizeof message;
  message.grant = 0;
  message.block = make_null_block(message.pool.id);
  write(0, bytes_of(message));
  write(4, cupool::test::sample_pages());
  write(0, bytes_of(cupool::test::sample_paged_buffer()));
  write(1, bytes_of(make_control(message_type::attached, 0)));
  write(0, bytes_of(make_control(message_type::unmap, 1)));
}

}  // namespace

/// The seeds are made from the current structures, so that they cannot go stale.
extern "C" int LLVMFuzzerInitialize(int*, char***) {
  if (const char* folder = std::getenv("CUPOOL_FUZZ_SEEDS")) write_seeds(folder);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  if (size == 0) return 0;
  const std::size_t descriptors = data[0] % (most_pages_in_message + 4);
  const std::string_view bytes{reinterpret_cast<const char*>(data) + 1, size - 1};
  accepts_or_refuses([&] { decode_as_buffer(bytes, descriptors); });
  accepts_or_refuses([&] { decode_as_buffer(repaired(bytes), descriptors); });
  accepts_or_refuses([&] { decode_as_pages(bytes, descriptors); });
  accepts_or_refuses([&] { decode_as_control(bytes, descriptors); });
  return 0;
}
