// What environment variables say about a new pool.
#pragma once

#include <cstdlib>
#include <cupool/detail/base/process.hpp>
#include <cupool/detail/base/text.hpp>
#include <cupool/properties.hpp>
#include <string>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Empty if it is not set.
inline std::string environment_setting(const char* name) {
  const char* const setting = std::getenv(name);
  return setting != nullptr ? setting : "";
}

/// compute-sanitizer cannot see into a segment, so the cache is off under it unless CUPOOL_CACHE=1.
inline bool environment_allows_cache() {
  const std::string setting = environment_setting("CUPOOL_CACHE");
  return setting.empty() ? !under_compute_sanitizer() : setting != "0";
}

inline backing backing_from_environment(backing otherwise) {
  const std::string setting = environment_setting("CUPOOL_BACKING");
  for (const backing which : {backing::pages, backing::driver_pool}) {
    if (setting == name_of(which)) return which;
  }
  if (setting.empty() || setting == name_of(backing::automatic)) return otherwise;
  refuse("create a pool",
         "CUPOOL_BACKING is \"" + setting + "\", but must be pages, driver_pool or automatic");
}

}  // namespace detail
CUPOOL_END_NAMESPACE
