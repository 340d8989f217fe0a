// Tensors on pages, between processes. PyTorch sends only bytes, keeps a tensor alive while any process has
// it, and orders the streams itself. So a tensor's handle is the ticket of a standing offer for its pages.
#pragma once

#include "../buffers/claims.hpp"
#include "../buffers/offers.hpp"
#include "streams.hpp"

namespace cupool::python {

/// What a sender passes to PyTorch as a tensor's handle.
struct pages_handle {
  /// PyTorch's own allocator reads the first byte as a version, and refuses so high a one. The last is this
  /// format's version.
  using tag = std::array<char, 8>;
  static constexpr tag expected{'\x7f', 'c', 'u', 'p', 'o', 'o', 'l', '\2'};

  tag format = expected;
  ticket pages;
  std::uint64_t user;

  /// Empty if the bytes are some other allocator's handle.
  static std::optional<pages_handle> parse(const std::vector<char>& bytes) {
    if (bytes.size() < expected.size() || !std::equal(expected.begin(), expected.end() - 1, bytes.begin()))
      return std::nullopt;
    pages_handle result{};
    if (bytes.size() != sizeof result || !std::equal(expected.begin(), expected.end(), bytes.begin()))
      throw std::runtime_error{
          "cupool: cannot open a shared tensor: its handle is damaged, or is from another release"};
    std::memcpy(static_cast<void*>(&result), bytes.data(), sizeof result);
    return result;
  }
};
static_assert(std::has_unique_object_representations_v<pages_handle> &&
              sizeof(pages_handle) != sizeof(CUipcMemHandle));

/// Thread-safe. Its server is not that of the buffers, whose channels wait for streams.
class tensor_sender {
 public:
  tensor_sender() = default;
  tensor_sender(const tensor_sender&) = delete;
  tensor_sender& operator=(const tensor_sender&) = delete;
  ~tensor_sender() {
    if (server_) server_->stop();
  }

  pages_handle offer(const pool_access& pool, std::vector<detail::placed_page> pages) {
    const offer_server& from = server();
    const detail::context_scope scope{pool.service().context()};
    for (const detail::placed_page& page : pages) {
      if (const detail::shared_page memory = page.memory.lock()) sockets::page_descriptor::prepare(*memory);
    }

    return {
        pages_handle::expected, {from.name, from.offers->standing.add(pool, std::move(pages))}, ::geteuid()};
  }

 private:
  const offer_server& server() {
    const std::lock_guard lock{mutex_};
    if (!server_) server_ = offer_server::start();
    return *server_;
  }

  std::mutex mutex_;
  std::shared_ptr<offer_server> server_;
};

/// Thread-safe. Tensors on the same pages share one claim.
class tensor_receiver {
 public:
  explicit tensor_receiver(primary_contexts& contexts) noexcept : contexts_{contexts} {}

  std::shared_ptr<void> open(const pages_handle& handle, int device) {
    const view_key key{handle.pages.server, handle.pages.offer, device};
    std::shared_ptr<viewed_pages> found = find_or_enter(key, nullptr);
    // With no lock held: a sender that is stopped must hold up only its own tensors.
    if (found == nullptr) found = find_or_enter(key, claim(handle, device));
    return {found, found->data()};
  }

 private:
  using view_key = std::tuple<std::uint64_t, std::uint64_t, int>;

  static constexpr std::chrono::seconds patience{30};

  std::shared_ptr<viewed_pages> claim(const pages_handle& handle, int device) {
    const detail::context_scope scope{contexts_.of(device)};
    const sockets::deadline until{patience};
    return sender_connection::to(handle.pages.server, static_cast<uid_t>(handle.user))
        ->view(handle.pages.offer, [&] {
          if (until.passed())
            throw ipc::error{ipc::errc::timed_out,
                             "cannot open a shared tensor: the process that sent it does not answer"};
        });
  }

  std::shared_ptr<viewed_pages> find_or_enter(const view_key& key,
                                              const std::shared_ptr<viewed_pages>& made) {
    const std::lock_guard lock{mutex_};
    forget_closed();
    std::weak_ptr<viewed_pages>& known = views_[key];
    if (std::shared_ptr<viewed_pages> found = known.lock()) return found;
    known = made;
    return made;
  }

  void forget_closed() {
    if (views_.size() < 2 * open_at_last_count_) return;
    for (auto next = views_.begin(); next != views_.end();)
      next = next->second.expired() ? views_.erase(next) : std::next(next);
    open_at_last_count_ = views_.size();
  }

  primary_contexts& contexts_;
  std::mutex mutex_;
  std::map<view_key, std::weak_ptr<viewed_pages>> views_;
  std::size_t open_at_last_count_ = 0;
};

}  // namespace cupool::python
