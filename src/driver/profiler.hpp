// NVTX ranges in the domain "cupool", where the toolkit has the header.
#pragma once

#include <cupool/detail/base/abi.hpp>

// A program may define NVTX_DISABLE in some files only. The two classes have different names, so that the
// linker cannot pair the constructor of one with the destructor of the other.
#if __has_include(<nvtx3/nvToolsExt.h>) && !defined(NVTX_DISABLE)
#include <nvtx3/nvToolsExt.h>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class nvtx_range {
 public:
  explicit nvtx_range(const char* name) noexcept {
    nvtxEventAttributes_t range{};
    range.version = NVTX_VERSION;
    range.size = sizeof range;
    range.messageType = NVTX_MESSAGE_TYPE_ASCII;
    range.message.ascii = name;
    nvtxDomainRangePushEx(domain(), &range);
  }
  nvtx_range(const nvtx_range&) = delete;
  nvtx_range& operator=(const nvtx_range&) = delete;
  ~nvtx_range() { nvtxDomainRangePop(domain()); }

 private:
  static nvtxDomainHandle_t domain() noexcept {
    static nvtxDomainHandle_t handle = nvtxDomainCreateA("cupool");
    return handle;
  }
};

using profiler_range = nvtx_range;

}  // namespace detail
CUPOOL_END_NAMESPACE
#else
CUPOOL_BEGIN_NAMESPACE
namespace detail {

struct no_range {
  explicit no_range(const char* /*name*/) noexcept {}
};

using profiler_range = no_range;

}  // namespace detail
CUPOOL_END_NAMESPACE
#endif
