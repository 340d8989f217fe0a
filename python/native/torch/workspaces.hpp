// Tells cuBLAS's workspaces from tensors.
//
// PyTorch allocates one at a stream's first product, and uses it for every later one. If it slept with the
// region that happened to be open then, no other model could multiply. Only the call stack tells what it is.
#pragma once

#include <dlfcn.h>
#include <execinfo.h>

#include <algorithm>
#include <array>
#include <mutex>
#include <string_view>
#include <unordered_map>

namespace cupool::python {

/// Thread-safe.
class workspace_sites {
 public:
  /// `caller` is a return address on this thread's stack, or null.
  bool has(const void* caller) {
    if (caller == nullptr) return false;
    std::unique_lock lock{mutex_};
    if (const auto known = known_.find(caller); known != known_.end()) return known->second;
    lock.unlock();  // The loader has a lock of its own.
    const bool found = is_near_blas(caller);
    lock.lock();
    return known_[caller] = found;
  }

 private:
  /// A tensor's allocation is many more frames away from any such function.
  static constexpr std::ptrdiff_t nearest_frames = 3;

  static bool is_near_blas(const void* caller) noexcept {
    std::array<void*, 24> frames{};
    void** const end = frames.data() + ::backtrace(frames.data(), frames.size());
    void** const first = std::find(frames.data(), end, caller);
    return std::any_of(first, first + std::min(end - first, nearest_frames), [](void* frame) {
      Dl_info found{};
      return ::dladdr(frame, &found) != 0 && found.dli_sname != nullptr &&
             std::string_view{found.dli_sname}.find("CUDABlas") != std::string_view::npos;
    });
  }

  std::mutex mutex_;
  std::unordered_map<const void*, bool> known_;
};

}  // namespace cupool::python
