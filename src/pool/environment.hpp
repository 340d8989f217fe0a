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

/// Empty if it is not set. "max" is `SIZE_MAX`.
inline std::optional<std::size_t> size_from_environment(const char* name, int device, const char* action) {
  const std::string setting = environment_setting(name);
  if (setting.empty()) return std::nullopt;
  if (setting == "max") return SIZE_MAX;
  if (const std::optional<std::uint64_t> bytes = parse_size(setting)) return bytes;
  if (const std::optional<double> percent = parse_percentage(setting))
    return percent_of_device_memory(*percent, device);
  refuse(action, name + (" is \"" + setting) + "\", but must be max, a size such as " + size_examples +
                     ", or a percentage above 0 and up to 100, such as 80%");
}

/// It can switch checks on or widen them, but not the reverse.
inline void add_checks_from_environment(memory_pool_properties& properties) {
  const std::string setting = environment_setting("CUPOOL_CHECKS");
  if (!setting.empty() && setting != "0" && setting != "1" && setting != "all")
    refuse("create a pool", "CUPOOL_CHECKS is \"" + setting + "\", but must be 0, 1 or all");
  properties.check_every_byte = properties.check_every_byte || setting == "all";
  properties.checks = properties.checks || properties.check_every_byte || setting == "1";
}

inline memory_pool_properties default_properties_from_environment(int device) {
  const auto read = [&](const char* name) {
    return size_from_environment(name, device, "create a default pool").value_or(SIZE_MAX);
  };
  memory_pool_properties properties;
  if (const std::size_t limit = read("CUPOOL_MAX_POOL_SIZE"); limit != SIZE_MAX)
    properties.max_pool_size = limit;
  properties.release_threshold = read("CUPOOL_RELEASE_THRESHOLD");
  return properties;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
