// NVTX ranges in the domain "cupool", where the toolkit has the header.
#pragma once

#if __has_include(<nvtx3/nvToolsExt.h>) && !defined(NVTX_DISABLE)
#include <nvtx3/nvToolsExt.h>

namespace cupool::detail {

class profiler_range {
 public:
  explicit profiler_range(const char* name) noexcept {
    nvtxEventAttributes_t range{};
    range.version = NVTX_VERSION;
    range.size = sizeof range;
    range.messageType = NVTX_MESSAGE_TYPE_ASCII;
    range.message.ascii = name;
    nvtxDomainRangePushEx(domain(), &range);
  }
  profiler_range(const profiler_range&) = delete;
  profiler_range& operator=(const profiler_range&) = delete;
  ~profiler_range() { nvtxDomainRangePop(domain()); }

 private:
  static nvtxDomainHandle_t domain() noexcept {
    static nvtxDomainHandle_t handle = nvtxDomainCreateA("cupool");
    return handle;
  }
};

}  // namespace cupool::detail
#else
namespace cupool::detail {

struct profiler_range {
  explicit profiler_range(const char* /*name*/) noexcept {}
};

}  // namespace cupool::detail
#endif
