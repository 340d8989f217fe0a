// Another process's pages, mapped side by side as they are there.
#pragma once

#include "../frameworks/segment_map.hpp"
#include "page_server.hpp"
#include "streams.hpp"

namespace cupool::python {

/// What a sender passes to PyTorch as a tensor's handle.
struct pages_handle {
  /// PyTorch's own allocator reads the first byte as a version, and refuses so high a one. The last is this
  /// format's version.
  using tag = std::array<char, 8>;
  static constexpr tag expected{'\x7f', 'c', 'u', 'p', 'o', 'o', 'l', '\1'};

  tag format = expected;
  server_key server;
  std::int64_t device;
  extent span;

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

class imported_pages {
 public:
  imported_pages(const pages_handle& handle, int device, CUcontext context) : context_{context} {
    const detail::context_scope scope{context_};
    range_ = {detail::try_reserve_addresses(handle.span.size), handle.span.size};
    if (range_.base == 0) fail("this process has no address space left for it");
    try {
      for (std::size_t done = 0; done < range_.size; done += mapped_.back().size) map_one(handle, done);
      let_in(device);
      let_in_peers_of(device);
    } catch (...) {
      unmap();
      throw;
    }
  }
  imported_pages(const imported_pages&) = delete;
  imported_pages& operator=(const imported_pages&) = delete;

  /// PyTorch drops this before it waits for its stream, and unmapping waits for nothing.
  ~imported_pages() {
    if (!detail::driver_usable()) return;
    try {
      for (CUcontext user :
           detail::active_primary_contexts([&](int other) { return readers_.count(other) != 0; })) {
        const detail::context_scope scope{user};
        detail::synchronize_context();
      }
      const detail::context_scope scope{context_};
      unmap();
    } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch): work may still use it, so it stays mapped.
    }
  }

  [[nodiscard]] void* data() const noexcept { return reinterpret_cast<void*>(range_.base); }

 private:
  static constexpr std::chrono::seconds patience{30};

  [[noreturn]] static void fail(const std::string& reason) {
    throw std::runtime_error{"cupool: cannot open a shared tensor: " + reason};
  }

  void let_in(int reader) {
    detail::set_page_access(range_, reader, detail::permission::granted);
    readers_.insert(reader);
  }

  /// PyTorch's own allocator does not say when it enables peer access, which would cover its own imports. A
  /// GPU that the driver refuses may never be used.
  void let_in_peers_of(int device) {
    for (int peer = detail::device_count(); peer-- > 0;) {
      try {
        if (peer != device && detail::can_access_peer(peer, device)) let_in(peer);
      } catch (const cuda_error&) {  // NOLINT(bugprone-empty-catch)
      }
    }
  }

  static std::pair<std::size_t, detail::unique_fd> ask(const pages_handle& handle, std::size_t offset) {
    const page_question question{handle.server.of_receiver, handle.device, handle.span.base + offset};
    for (const sockets::deadline until{patience}; !until.passed();
         std::this_thread::sleep_for(sockets::tick)) {
      const detail::unique_fd socket = sockets::make_socket();
      if (const int failure = handle.server.address().connect(socket.get())) {
        if (failure == EAGAIN || failure == EINTR) continue;
        fail("the process that sent it has ended, or is in another network namespace");
      }
      page_answer answer{};
      detail::unique_fd descriptor;
      if (sockets::try_send(socket.get(), bytes_of(question)) != sockets::transfer::done ||
          !receive(socket.get(), until, answer, &descriptor) || answer.proof != handle.server.of_server)
        continue;
      if (answer.size == 0 || answer.size > handle.span.size - offset) fail("its sender has freed it");
      if (!descriptor) fail("this process has too many open files");
      return {answer.size, std::move(descriptor)};
    }
    fail("the process that sent it does not answer");
  }

  void map_one(const pages_handle& handle, std::size_t offset) {
    const auto [size, descriptor] = ask(handle, offset);
    mapped_.reserve(2 * mapped_.size() + 1);
    const auto release = [](const detail::page_handle* page) { detail::release_page(*page); };
    const detail::page_handle page = detail::import_page(descriptor.get());
    const std::unique_ptr<const detail::page_handle, decltype(release)> only_the_mapping_keeps_it{&page,
                                                                                                  release};
    detail::map_page({range_.base + offset, size}, page);
    mapped_.push_back({range_.base + offset, size});
  }

  void unmap() noexcept {
    for (const extent page : mapped_) detail::try_unmap_page(page);
    detail::free_addresses(range_);
  }

  CUcontext context_;
  extent range_;
  std::vector<extent> mapped_;
  std::set<int> readers_;
};

/// Thread-safe. Tensors on the same pages share one mapping.
class import_table {
 public:
  explicit import_table(primary_contexts& contexts) noexcept : contexts_{contexts} {}

  std::shared_ptr<void> open(const pages_handle& handle, int device) {
    const import_key key{bytes_of(handle), device};
    std::shared_ptr<imported_pages> found = find_or_enter(key, nullptr);
    if (found == nullptr) {
      // With no lock held: a sender that is stopped must hold up only its own tensors.
      const auto made = std::make_shared<imported_pages>(handle, device, contexts_.of(device));
      found = find_or_enter(key, made);
    }
    return {found, found->data()};
  }

 private:
  using import_key = std::pair<std::string, int>;

  std::shared_ptr<imported_pages> find_or_enter(const import_key& key,
                                                const std::shared_ptr<imported_pages>& made) {
    const std::lock_guard lock{mutex_};
    forget_closed();
    std::weak_ptr<imported_pages>& known = imports_[key];
    if (std::shared_ptr<imported_pages> found = known.lock()) return found;
    known = made;
    return made;
  }

  void forget_closed() {
    if (imports_.size() < 2 * open_at_last_count_) return;
    for (auto next = imports_.begin(); next != imports_.end();)
      next = next->second.expired() ? imports_.erase(next) : std::next(next);
    open_at_last_count_ = imports_.size();
  }

  primary_contexts& contexts_;
  std::mutex mutex_;
  std::map<import_key, std::weak_ptr<imported_pages>> imports_;
  std::size_t open_at_last_count_ = 0;
};

}  // namespace cupool::python
