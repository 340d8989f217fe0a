// Keeps UCX from pages that can be exported.
//
// From 1.22, its `cuda_ipc` transport exports the page at a buffer's start, and takes it for the whole
// buffer. So it silently sends only that page. Other pages it refuses, and copies through buffers of its own.
#pragma once

#include <link.h>

#include <cstdlib>
#include <sstream>
#include <string>
#include <string_view>

namespace cupool::python {

/// UCX loads its CUDA transports when it starts, and has read its settings by then.
inline bool has_ucx_started() noexcept {
  const auto is_it = [](dl_phdr_info* library, std::size_t, void*) -> int {
    return std::string_view{library->dlpi_name}.find("libuct_cuda") != std::string_view::npos ? 1 : 0;
  };
  return dl_iterate_phdr(is_it, nullptr) != 0;
}

/// Takes `cuda_ipc` out of UCX_TLS. False if that is too late, or if the user has asked for it by name.
inline bool keep_ucx_from_exporting() {
  if (has_ucx_started()) return false;
  const char* const setting = std::getenv("UCX_TLS");
  const std::string transports = setting != nullptr && *setting != 0 ? setting : "all";
  const bool excludes = transports.front() == '^';
  std::istringstream names{transports.substr(excludes ? 1 : 0)};
  bool is_named = false;
  for (std::string name; std::getline(names, name, ',');)
    is_named = is_named || name == "cuda" || name.find("cuda_ipc") != std::string::npos || name == "all";
  if (transports != "all" && excludes == is_named) return true;
  if (transports != "all" && !excludes) return false;
  return ::setenv("UCX_TLS", (excludes ? transports + ",cuda_ipc" : "^cuda_ipc").c_str(), 1) == 0;
}

}  // namespace cupool::python
