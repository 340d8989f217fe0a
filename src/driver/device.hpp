// What the machine has: its GPUs and NUMA nodes, and what they can do.
#pragma once

#include <algorithm>
#include <array>
#include <cupool/detail/base/memory_kind.hpp>
#include <cupool/detail/base/text.hpp>
#include <cupool/properties.hpp>
#include <sstream>
#include <string>
#include <vector>

#include "load.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

// CUDA 12's headers lack these names, but a program built with them may run on a CUDA 13 driver.
inline constexpr int managed_allocation_type = 2;
inline constexpr int first_driver_with_managed_pools = 13000;
inline constexpr int first_driver_with_host_pools = 13000;
inline constexpr int host_pools_attribute = 144;

/// Ends the reason why a driver pool cannot be had.
inline constexpr const char* use_plain = "; backing::plain needs no pool of the driver's";

inline bool means_no_context(CUresult result) noexcept {
  return result == CUDA_ERROR_INVALID_CONTEXT || result == CUDA_ERROR_CONTEXT_IS_DESTROYED;
}

/// As the runtime would answer: device 0 on a thread that has chosen none.
inline int current_device() {
  CUdevice device = 0;
  const CUresult result = driver().context_device(&device);
  if (means_no_context(result)) return 0;
  if (result != CUDA_SUCCESS) throw_cuda_error(result, driver().context_device.symbol);
  return device;
}

/// False on a thread that has chosen none.
inline bool is_current_device(int device) noexcept {
  CUdevice current = 0;
  return driver().context_device(&current) == CUDA_SUCCESS && current == device;
}

inline int device_count() {
  int count = 0;
  driver().device_count.or_throw(&count);
  return count;
}

inline std::string device_name(int device) {
  entry_point<char*, int, CUdevice> get_name{"cuDeviceGetName"};
  driver().bind(get_name);
  std::array<char, 256> name{};
  get_name.or_throw(name.data(), name.size() - 1, device);
  return name.data();
}

inline int device_attribute(CUdevice_attribute attribute, int device) {
  int value = 0;
  driver().device_attribute.or_throw(&value, attribute, device);
  return value;
}

inline int driver_version() {
  int version = 0;
  driver().version.or_throw(&version);
  return version;
}

inline std::vector<int> numa_nodes() {
  std::vector<int> nodes;
  std::istringstream list{driver().online_nodes()};
  for (int first = 0; list >> first; list.ignore()) {
    int last = first;
    if (list.peek() == '-') list.ignore() >> last;
    while (first <= last) nodes.push_back(first++);
  }
  return nodes;
}

inline void require_device(int device, const std::string& action) {
  const int count = device_count();
  if (device >= 0 && device < count) return;
  refuse(action, count == 1 ? "this process sees only device 0"
                            : "this process sees devices 0 to " + std::to_string(count - 1));
}

inline void require_node(int node, const std::string& action) {
  const std::vector<int> nodes = numa_nodes();
  if (std::count(nodes.begin(), nodes.end(), node) != 0) return;
  std::string list = nodes.size() == 1 ? "only node " : "nodes ";
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (i != 0) list += i + 1 == nodes.size() ? " and " : ", ";
    list += std::to_string(nodes[i]);
  }
  refuse(action, "this machine has " + list);
}

/// Whether `device` can use a pinned pool at `place`, which is a node or the host as a whole. The driver
/// creates one all the same, and the first copy then fails.
inline bool reaches_pinned_pools(int device, location place) {
  if (place.type == location::kind::numa) {
    return device_attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_MEMORY_POOLS_SUPPORTED, device) != 0;
  }
  return driver_version() >= first_driver_with_host_pools &&
         device_attribute(static_cast<CUdevice_attribute>(host_pools_attribute), device) != 0;
}

inline void require_pinned_pools(int device, location place, const std::string& action) {
  if (reaches_pinned_pools(device, place)) return;
  unsupported(action, "device " + std::to_string(device) + " does not support host memory pools" +
                          (place.type == location::kind::numa ? " on NUMA nodes" : "") + use_plain);
}

/// Empty if managed pools work. Every device can reach their memory, so every device must support them.
inline std::string why_no_managed_pools() {
  const int version = driver_version();
  if (version < first_driver_with_managed_pools) {
    return "managed pools need a CUDA 13 driver, and this one is for CUDA " + std::to_string(version / 1000) +
           "." + std::to_string(version % 1000 / 10);
  }
  for (int device = device_count(); device-- > 0;) {
    if (device_attribute(CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS, device) == 0) {
      return "device " + std::to_string(device) + " lacks concurrent managed access";
    }
  }
  return {};
}

/// Whether `device` has a decompression engine, which can use only memory that was created for it.
inline bool has_decompression(int device) {
  return device_attribute(CU_DEVICE_ATTRIBUTE_MEM_DECOMPRESS_ALGORITHM_MASK, device) != 0;
}

inline bool can_access_peer(int device, int peer) {
  int possible = 0;
  driver().device_can_access_peer.or_throw(&possible, device, peer);
  return possible != 0;
}

/// Throws unless `device` can be given access to a pool at `place`. A place that is not known passes.
inline void require_reachable_from(int device, memory_kind kind, location place, const std::string& action) {
  if (place == location::none()) return;
  if (kind == memory_kind::pinned) require_pinned_pools(device, place, action);
  if (kind == memory_kind::device && !can_access_peer(device, place.id)) {
    unsupported(action, "it has no peer access to device " + std::to_string(place.id));
  }
}

}  // namespace detail
CUPOOL_END_NAMESPACE
