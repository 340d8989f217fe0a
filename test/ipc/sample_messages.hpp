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

}  // namespace cupool::test
