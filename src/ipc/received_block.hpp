// What a buffer consists of: a place on a link's board, a mapping, and the stream behind which it goes back.
#pragma once

#include <memory>
#include <string>
#include <thread>

#include "import_link.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

struct received_block {
  /// Needs the context of `on` current. A failure gives the block straight back.
  void receive(const std::shared_ptr<import_link>& from, claim admitted, const decoded_buffer& received,
               CUstream on) {
    try {
      link = from;
      place = admitted;
      if (received.message.block.size != 0) map(received.message);
      metadata = received.metadata;
      bind(on);
      from->wait_on(on, admitted);
    } catch (...) {
      segment.reset();
      link.reset();
      from->release_now(admitted);
      throw;
    }
  }

  void map(const buffer_message& message) {
    if (is_on_pages(message)) {
      device = find_device(message.pool);
      data = link->map_pages(place, device);
    } else {
      segment = link->map(message);
      device = segment->pool().device();
      data = segment->locate(message.block);
    }
    size = message.block.size;
    is_pinned = message.pool.memory == memory_kind::pinned;
    enable_access_from(current_device());
  }

  void enable_access_from(int reader) const {
    if (size != 0)
      segment ? segment->pool().enable_access_from(reader) : link->open_pages_to(reader, place, device);
  }

  /// Needs the context of `on` current.
  void bind(CUstream on) {
    const context_ref regular = regular_context_of(on);
    context = current_context();
    regular_context = regular;
    stream = on;
    thread = std::this_thread::get_id();
  }

  void release() noexcept try {
    if (!link || !driver_usable()) return;
    // The link keeps the segment mapped until the sender, having seen the release, asks for it back.
    segment.reset();
    if (context.destroyed()) {
      if (regular_context.destroyed()) return link->release_now(place);
      // A green context's streams are gone, but their work runs on.
      const context_scope scope{regular_context.handle};
      return link->release_after(stream_after_everything().get(), place);
    }
    const context_scope scope{context.handle};
    // Another thread's default stream has no name here, but the legacy stream waits for it.
    const bool out_of_reach = stream == CU_STREAM_PER_THREAD && thread != std::this_thread::get_id();
    CUstream behind = out_of_reach ? CU_STREAM_LEGACY : stream;
    if (surely_not_capturing(behind)) link->release_after(behind, place);
  } catch (const std::exception&) {
    return;  // The context has failed. Keeping the block is the safe side.
  }

  std::shared_ptr<import_link> link;              ///< Null until `receive` has succeeded.
  std::shared_ptr<const segment_import> segment;  ///< Null on pages.
  claim place;
  void* data = nullptr;
  std::size_t size = 0;
  int device = -1;
  bool is_pinned = false;
  std::string metadata;
  CUstream stream = nullptr;
  context_ref context;
  context_ref regular_context;  ///< The same, unless that is a green one.
  std::thread::id thread;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
