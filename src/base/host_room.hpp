// How much more memory the process can have. The kernel grants any mapping, and would rather kill the process
// than refuse it a page.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/sizes.hpp>
#include <fstream>
#include <optional>
#include <string>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The number after the word `key` in a file, or with no key at its start.
inline std::optional<std::size_t> read_figure(const std::string& path, const std::string& key = {}) {
  std::ifstream file{path};
  for (std::string word; word != key && file >> word;) {
  }
  std::size_t figure = 0;
  return file >> figure ? std::optional{figure} : std::nullopt;
}

/// The names that one version of control groups has for a group's figures.
struct group_files {
  const char *controller, *mount, *limit, *usage, *active_cache, *inactive_cache;
};

/// The least that the group at `path` and those above it leave. Their file cache makes way.
inline std::size_t room_in_groups(const std::string& root, const group_files& names, std::string path) {
  std::size_t room = SIZE_MAX;
  for (path += '/'; !path.empty(); path.pop_back()) {
    if (path.back() != '/') continue;
    const std::string folder = std::string{root}.append(names.mount).append(path);
    const std::optional<std::size_t> limit = read_figure(folder + names.limit);
    if (!limit) continue;
    const std::size_t cache = read_figure(folder + "memory.stat", names.active_cache).value_or(0) +
                              read_figure(folder + "memory.stat", names.inactive_cache).value_or(0);
    const std::size_t taken = saturating_minus(read_figure(folder + names.usage).value_or(0), cache);
    room = std::min(room, saturating_minus(*limit, taken));
  }
  return room;
}

/// Without swapping, and within the limits of its container. `root` is where the kernel's files are.
inline std::size_t read_host_room(const std::string& root = {}) {
  constexpr group_files versions[]{
      {"::", "/sys/fs/cgroup", "memory.max", "memory.current", "active_file", "inactive_file"},
      {":memory:", "/sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
       "total_active_file", "total_inactive_file"}};
  const std::optional<std::size_t> available = read_figure(root + "/proc/meminfo", "MemAvailable:");
  std::size_t room = available ? *available * kibibyte : SIZE_MAX;
  std::ifstream groups{root + "/proc/self/cgroup"};
  for (std::string line; std::getline(groups, line);) {
    const std::size_t path = line.find('/');
    for (const group_files& names : versions) {
      if (path != std::string::npos && line.find(names.controller) < path)
        room = std::min(room, room_in_groups(root, names, line.substr(path)));
    }
  }
  // The rest of the program must go on too.
  constexpr std::size_t reserve = 256 * mebibyte;
  return saturating_minus(room, reserve);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
