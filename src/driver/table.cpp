// The empty table, and the driver's errors as exceptions.

#include <cupool/errors.hpp>

#include "table.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

loaded_driver::loaded_driver() noexcept { process().streams = &api; }

std::string error_name(CUresult result) {
  const char* name = nullptr;
  const bool known = driver().error_name(result, &name) == CUDA_SUCCESS && name != nullptr;
  return known ? name : "error " + std::to_string(result);
}

void throw_cuda_error(CUresult result, const char* symbol) {
  const std::string call{symbol};
  throw cuda_error{static_cast<cudaError_t>(result),
                   "cupool: " + call.substr(0, call.find("_v")) + " failed: " + error_name(result)};
}

void throw_missing(const char* symbol) {
  throw cuda_error{cudaErrorInsufficientDriver, std::string{"cupool: the CUDA driver lacks "} + symbol +
                                                    ": install one for CUDA 12.9 or later"};
}

}  // namespace detail
CUPOOL_END_NAMESPACE
