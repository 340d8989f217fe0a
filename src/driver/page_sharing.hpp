// Passing pages and `cudaMalloc`'s memory to another process. All of these can block.
#pragma once

#include <fcntl.h>

#include <cupool/detail/base/descriptor.hpp>

#include "virtual_memory.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

// Few programs need these, so each is looked up at its use.
inline constexpr entry_point<void*, page_handle, CUmemAllocationHandleType, unsigned long long>
    export_page_call{"cuMemExportToShareableHandle"};
inline constexpr entry_point<page_handle*, void*, CUmemAllocationHandleType> import_page_call{
    "cuMemImportFromShareableHandle"};
inline constexpr entry_point<CUdeviceptr*, std::size_t*, CUdeviceptr> address_range_call{
    "cuMemGetAddressRange_v2"};
inline constexpr entry_point<CUipcMemHandle*, CUdeviceptr> export_allocation_call{"cuIpcGetMemHandle"};

template <class Call>
Call looked_up(Call call) {
  driver().bind(call);
  return call;
}

/// The driver's descriptor is not close-on-exec.
inline unique_fd export_page(page_handle page) CUPOOL_UNLOCKED {
  int fd = -1;
  looked_up(export_page_call).or_throw(&fd, page, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  ::fcntl(fd, F_SETFD, FD_CLOEXEC);
  return unique_fd{fd};
}

/// The descriptor can be closed afterwards.
inline page_handle import_page(int fd) CUPOOL_UNLOCKED {
  page_handle page = 0;
  looked_up(import_page_call)
      .or_throw(&page, reinterpret_cast<void*>(std::intptr_t{fd}), CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
  return page;
}

/// The plain allocation that has `address`.
inline extent allocation_around(std::uintptr_t address) CUPOOL_UNLOCKED {
  CUdeviceptr base = 0;
  std::size_t size = 0;
  looked_up(address_range_call).or_throw(&base, &size, address);
  return {base, size};
}

struct exported_allocation {
  CUipcMemHandle handle{};
  CUdeviceptr base = 0;
};

/// For `cudaIpcOpenMemHandle`: all of the allocation that has `address`.
inline exported_allocation export_allocation(std::uintptr_t address) CUPOOL_UNLOCKED {
  exported_allocation result;
  result.base = allocation_around(address).base;
  looked_up(export_allocation_call).or_throw(&result.handle, result.base);
  return result;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
