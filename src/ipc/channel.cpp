// The methods of channels and listeners.

#include <cupool/ipc/channel.hpp>

#include "channel_end.hpp"
#include "received_block.hpp"
#include "rendezvous.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc {

channel::channel(detail::unique_fd socket) : state_{new detail::channel_end{std::move(socket)}} {}

void channel::closer::operator()(detail::channel_end* end) const noexcept { delete end; }

channel channel::adopt(int fd, const trust& trusted) {
  if (!detail::is_packet_socket(fd)) {
    detail::refuse("adopt descriptor " + std::to_string(fd), "it is not a Unix SOCK_SEQPACKET socket");
  }
  detail::unique_fd socket{fd};
  detail::check_peer(fd, trusted.users);
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return channel{std::move(socket)};
}

detail::channel_end& channel::opened() const {
  if (!state_) detail::refuse("use this channel", "it is closed, or was never connected");
  return *state_;
}

int channel::fd() const noexcept { return state_ ? state_->socket.get() : -1; }

void channel::send_block(const memory_pool_base& from, const void* pointer, std::size_t bytes,
                         CUstream stream, std::string_view metadata, std::chrono::milliseconds timeout) {
  const detail::deadline until{timeout};
  const detail::pool_access pool{from};
  detail::channel_end& self = opened();
  detail::load_sharing();
  detail::require_shareable(pool);
  if (!detail::offers(pool, cudaMemHandleTypePosixFileDescriptor)) {
    detail::refuse("send from a pool that has only fabric handles", "use ipc::export_pool and export_block");
  }
  if (metadata.size() > max_metadata_size) {
    detail::refuse("send " + std::to_string(metadata.size()) + " bytes of metadata",
                   "the limit is " + std::to_string(max_metadata_size));
  }
  const detail::stream_scope scope{stream, pool.settings().device, "send a buffer"};
  detail::lent_block block = bytes != 0 ? detail::lent_block{pool, pointer, bytes} : detail::lent_block{};
  self.ensure_outgoing(stream).send(fd(), pool, std::move(block), stream, metadata, until);
}

buffer channel::receive_on(CUstream stream, std::chrono::milliseconds timeout) {
  detail::channel_end& self = opened();
  const detail::deadline until{timeout};
  detail::load_sharing();
  const detail::stream_scope scope{stream, 0, "receive a buffer"};

  buffer result;
  result.state_.reset(new detail::received_block);  // Before a message is admitted, which has to be released.
  detail::packet packet;
  detail::decoded_buffer received{};
  std::optional<detail::claim> admitted;
  while (!(admitted = self.try_admit(packet, received, stream))) {
    if (!detail::wait_for(fd(), POLLIN, until)) throw error{errc::timed_out, "no buffer arrived in time"};
  }
  result.state_->receive(self.incoming, *admitted, received, stream);
  return result;
}

std::size_t channel::outstanding() const {
  detail::export_link* const link = opened().existing_outgoing();
  return link != nullptr ? link->outstanding() : 0;
}

void channel::wait_released(std::chrono::milliseconds timeout, std::size_t at_most) const {
  if (auto* const link = opened().existing_outgoing())
    link->wait_released(at_most, detail::deadline{timeout});
}

listener::listener(const std::string& path, trust trusted)
    : socket_{new detail::bound_socket{path, std::move(trusted.users)}} {}

void listener::closer::operator()(detail::bound_socket* socket) const noexcept { delete socket; }

channel listener::accept(std::chrono::milliseconds timeout) const {
  if (!socket_) detail::refuse("accept", "the listener was moved from");
  return channel{socket_->accept(detail::deadline{timeout})};
}

int listener::fd() const noexcept { return socket_ ? socket_->fd() : -1; }

channel connect(const std::string& path, std::chrono::milliseconds timeout, const trust& trusted) {
  return channel{detail::connect_to(path, trusted.users, detail::deadline{timeout})};
}

std::pair<channel, channel> channel_pair() {
  auto ends = detail::make_socket_pair();
  return {channel{std::move(ends.first)}, channel{std::move(ends.second)}};
}

}  // namespace ipc
CUPOOL_END_NAMESPACE
