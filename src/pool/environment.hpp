// What environment variables say about a new pool.
#pragma once

#include <cstdlib>
#include <cupool/detail/base/process.hpp>
#include <cupool/detail/base/text.hpp>
#include <cupool/pools.hpp>
#include <string>

#include "../base/size_units.hpp"
#include "../base/surroundings.hpp"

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
  if (setting.empty() || setting == name_of(backing::automatic)) return otherwise;
  for (const backing which : all_backings) {
    if (setting == name_of(which)) return which;
  }
  refuse("create a pool",
         "CUPOOL_BACKING is \"" + setting + "\", but must be pages, plain, driver_pool or automatic");
}

inline memory_pool_properties default_properties_from_environment(int device) {
  const auto read = [&](const char* name, std::size_t otherwise) -> std::size_t {
    const std::string setting = environment_setting(name);
    if (setting.empty() || setting == "max") return otherwise;
    if (const std::optional<std::uint64_t> bytes = parse_size(setting)) return *bytes;
    if (const std::optional<double> percent = parse_percentage(setting))
      return percent_of_device_memory(*percent, device);
    refuse("create a default pool", name + (" is \"" + setting) + "\", but must be max, a size such as " +
                                        size_examples +
                                        ", or a percentage above 0 and up to 100, such as 80%");
  };
  memory_pool_properties properties;
  properties.max_pool_size = read("CUPOOL_MAX_POOL_SIZE", properties.max_pool_size);
  properties.release_threshold = read("CUPOOL_RELEASE_THRESHOLD", properties.release_threshold);
  return properties;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
