#pragma once

#include <src/ipc/wire.hpp>

namespace cupool::test {

/// A valid first message: it needs three descriptors.
inline ipc::detail::buffer_message sample_message() {
  using namespace ipc::detail;
  buffer_message message{};
  message.header = make_header(message_type::buffer, sizeof message, opens_link | opens_grant);
  message.grant = 1;
  message.slot = 2;
  message.ticket = 3;
  message.pool = {pool_magic, protocol_version, memory_kind::device, handle_kind::descriptor, {4}, {5}, -1, 0,
                  {}};
  message.block = {block_magic, protocol_version, 0, {4}, 6, 4096, 1024, 512, {7}, checksum_of({7})};
  return message;
}

/// A valid first message with two pages: it needs four descriptors.
inline std::string sample_pages() {
  using namespace ipc::detail;
  const pages_message start{
      make_header(message_type::pages, sizeof(pages_message) + 2 * sizeof(page_record), opens_link), 0,
      sample_message().pool};
  return std::string{bytes_of(start)}
      .append(bytes_of(page_record{first_page_grant, 8 * zone, zone}))
      .append(bytes_of(page_record{first_page_grant + 1, 9 * zone, 4 * zone}));
}

/// The message after those pages.
inline ipc::detail::buffer_message sample_paged_buffer() {
  using namespace ipc::detail;
  buffer_message message = sample_message();
  message.header = make_header(message_type::paged_buffer, sizeof message);
  message.sequence = 1;
  message.grant = 0;
  message.block = make_paged_block(message.pool.id, {8 * zone + 512, zone});
  return message;
}

}  // namespace cupool::test
