// A board orders streams across processes: a page-locked file of words that both sides' CPUs and GPUs can
// reach. An interprocess event would do that too, but only a word can be set from outside when the process
// that should have set it is dead.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <mutex>
#include <optional>
#include <vector>

#include "../driver/sharing.hpp"
#include "socket.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace ipc::detail {

/// Each slot has one word a stage, which takes the slot's ticket when its buffer reaches that stage.
enum class stage : unsigned {
  ready,     ///< The sender's work has ended.
  released,  ///< The receiver's work has ended.
  dropped,   ///< The receiver has queued the release.
};

class board {
 public:
  static constexpr std::size_t size = 3 * slot_count * sizeof(std::uint32_t);

  static unique_fd create_file() {
    unique_fd file{::memfd_create("cupool-board", MFD_CLOEXEC | MFD_ALLOW_SEALING)};
    if (!file || ::ftruncate(file.get(), size) != 0 ||
        ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
      throw_errno("create shared memory");
    }
    return file;
  }

  /// Streams can use it only if one is given, whose context is current, and only for as long as that stream's
  /// regular context lasts. Without the seal, the peer could turn every access into a SIGBUS.
  board(int file, std::optional<CUstream> stream)
      : pages_{nullptr, stream ? regular_context_of(*stream) : context_ref{}} {
    struct stat status{};
    const int seals = ::fcntl(file, F_GET_SEALS);
    if (seals < 0 || (seals & F_SEAL_SHRINK) == 0 || ::fstat(file, &status) != 0 || status.st_size != size) {
      throw error{errc::missing_descriptor, "the peer's board is not a sealed memory file of the right size"};
    }
    pages_.base = ::mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (pages_.base == MAP_FAILED) throw_errno("map shared memory");
    try {
      if (stream) register_pages(pages_.base, size);
    } catch (...) {
      ::munmap(pages_.base, size);
      throw;
    }
  }

  board(const board&) = delete;
  board& operator=(const board&) = delete;

  /// No stream may still use the board.
  ~board() {
    if (pages_.context.handle == nullptr) {
      ::munmap(pages_.base, size);
      return;
    }
    if (!driver_usable()) return;
    const std::lock_guard lock{retired().mutex};
    retired().all.push_back(pages_);
  }

  /// Compares as the GPU does, so that tickets may wrap around.
  bool has_reached(stage which, std::uint32_t slot, std::uint32_t ticket) const noexcept {
    return static_cast<std::int32_t>(__atomic_load_n(word(which, slot), __ATOMIC_ACQUIRE) - ticket) >= 0;
  }

  void set(stage which, std::uint32_t slot, std::uint32_t ticket) const noexcept {
    __atomic_store_n(word(which, slot), ticket, __ATOMIC_RELEASE);
  }

  /// Sets the word once the work queued on `stream` has ended and its writes are visible everywhere.
  void set_after(CUstream stream, stage which, std::uint32_t slot, std::uint32_t ticket) const {
    write_word_after(stream, word(which, slot), ticket);
  }

  /// Holds `stream` up until the word is set.
  void wait_on(CUstream stream, stage which, std::uint32_t slot, std::uint32_t ticket) const {
    if (has_reached(which, slot, ticket)) return;
    wait_for_word(stream, word(which, slot), ticket);
  }

  /// cuMemHostUnregister waits for every running kernel, and holds up all launches meanwhile. So ended boards
  /// pile up, and a background thread unregisters them in one go.
  static void dispose_of_retired(std::size_t at_least = 128) noexcept {
    std::vector<pages> due;
    {
      const std::lock_guard lock{retired().mutex};
      if (retired().all.size() >= at_least) due.swap(retired().all);
    }
    for (const pages& item : due) {
      try {
        if (!item.context.destroyed()) {
          const context_scope scope{item.context.handle};
          unregister_pages(item.base);
        }
        ::munmap(item.base, size);
      } catch (const std::exception&) {
        continue;  // The driver still knows the address, so it must stay taken.
      }
    }
  }

 private:
  struct pages {
    void* base;
    context_ref context;
  };

  struct retired_pages {
    static constexpr const char* process_wide_name = "retired boards";

    std::mutex mutex;
    std::vector<pages> all;
  };

  static retired_pages& retired() noexcept { return process_wide<retired_pages>(); }

  std::uint32_t* word(stage which, std::uint32_t slot) const noexcept {
    return static_cast<std::uint32_t*>(pages_.base) + static_cast<std::size_t>(which) * slot_count + slot;
  }

  pages pages_;
};

}  // namespace ipc::detail
CUPOOL_END_NAMESPACE
