// A buffer's methods.

#include <cupool/ipc/buffer.hpp>

#include "received_block.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

void* buffer::data() const noexcept { return state_ ? state_->data : nullptr; }
std::size_t buffer::size() const noexcept { return state_ ? state_->size : 0; }
int buffer::device() const noexcept { return state_ ? state_->device : -1; }

bool buffer::is_host_accessible() const noexcept { return state_ && state_->is_pinned; }

std::string_view buffer::metadata() const noexcept {
  return state_ ? std::string_view{state_->metadata} : "";
}
CUstream buffer::stream_handle() const noexcept { return state_ ? state_->stream : nullptr; }

void buffer::move_to(CUstream stream) {
  if (!state_ || !detail::driver_usable()) return;
  const detail::stream_scope scope{stream, 0, "move a buffer to this stream"};
  state_->bind(stream);
}

void buffer::enable_access_from(int device) const {
  if (state_) state_->enable_access_from(device);
}

void buffer::check() const {
  if (state_ && detail::driver_usable() && state_->link->was_cut_short(state_->place))
    detail::throw_sender_lost();
}

void buffer::releaser::operator()(detail::received_block* block) const noexcept {
  block->release();
  delete block;
}

}  // namespace ipc
CUPOOL_END_NAMESPACE
