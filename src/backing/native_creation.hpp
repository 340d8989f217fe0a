// Choosing the place of a new driver pool, and explaining why one cannot be created.
#pragma once

#include <string>
#include <vector>

#include "../driver/native_pool.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void check_sizes(const memory_pool_properties& properties, const std::string& action) {
  const std::string initial =
      "initial_pool_size " + std::to_string(properties.initial_pool_size) + " exceeds ";
  if (properties.max_pool_size != 0 && properties.initial_pool_size > properties.max_pool_size) {
    refuse(action, initial + "max_pool_size " + std::to_string(properties.max_pool_size));
  }
  if (properties.initial_pool_size > properties.release_threshold) {
    refuse(action, initial + "release_threshold " + std::to_string(properties.release_threshold) +
                       ", so the memory would be released at once");
  }
}

inline void check_properties(const memory_pool_properties& properties, int device,
                             const std::string& action) {
  check_sizes(properties, action);
  if (device_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device) == 0) {
    unsupported(action, "device " + std::to_string(device) + " does not support memory pools" + use_plain);
  }

  const int wanted = properties.allocation_handle_type;
  const std::string handle = "allocation_handle_type " + std::to_string(wanted);
  if ((wanted & ~(cudaMemHandleTypePosixFileDescriptor | cudaMemHandleTypeFabric)) != 0) {
    refuse(action, handle + " does not exist on Linux: use cudaMemHandleTypePosixFileDescriptor");
  }
  int offered = device_attribute(CU_DEVICE_ATTRIBUTE_MEMPOOL_SUPPORTED_HANDLE_TYPES, device);
  if ((wanted & cudaMemHandleTypeFabric) != 0 &&
      device_attribute(CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED, device) != 0) {
    offered |= cudaMemHandleTypeFabric;
  }
  if ((wanted & ~offered) != 0) {
    const char* name = (wanted & ~offered & cudaMemHandleTypeFabric) != 0 ? "fabric" : "file descriptor";
    unsupported(action, "device " + std::to_string(device) + " does not support " + name + " handles");
  }
}

inline void check_created(CUresult result, const memory_pool_properties& properties,
                          const std::string& action) {
  if (result == CUDA_SUCCESS) return;
  std::string message = "cupool: cannot " + action + ": cuMemPoolCreate failed: " + error_name(result);
  if ((properties.allocation_handle_type & cudaMemHandleTypeFabric) != 0) {
    message += "; fabric handles need access to an IMEX channel";
  }
  throw cuda_error{static_cast<cudaError_t>(result), message};
}

inline native_pool create_at(memory_kind kind, location place, int device,
                             const memory_pool_properties& properties, const std::string& action) {
  native_pool pool{nullptr, place, kind != memory_kind::managed && has_decompression(device)};
  check_created(try_create_pool(pool, kind, properties), properties, action);
  return pool;
}

/// Every node, with the one nearest `device` first.
inline std::vector<location> nodes_for(int device) {
  std::vector<location> places;
  const int nearest = device_attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  if (nearest >= 0) places.push_back(location::numa(nearest));
  for (const int node : numa_nodes()) {
    if (node != nearest) places.push_back(location::numa(node));
  }
  return places;
}

/// The node nearest `device`; failing that, any node; failing that, host memory on no particular node.
inline native_pool create_nearest_pinned(int device, const memory_pool_properties& properties,
                                         const std::string& action) {
  std::vector<location> places = nodes_for(device);
  if (!reaches_pinned_pools(device, location::numa(0))) places.clear();
  if (properties.allocation_handle_type == cudaMemHandleTypeNone &&
      reaches_pinned_pools(device, location::host())) {
    places.push_back(location::host());
  }
  if (places.empty()) require_pinned_pools(device, location::numa(0), action);

  CUresult first_refusal = CUDA_SUCCESS;
  for (const location place : places) {
    native_pool pool{nullptr, place, has_decompression(device)};
    const CUresult result = try_create_pool(pool, memory_kind::pinned, properties);
    if (result == CUDA_SUCCESS) return pool;
    if (first_refusal == CUDA_SUCCESS) first_refusal = result;
  }
  check_created(first_refusal, properties, action);
  unsupported(action, "this machine lists no NUMA node");
}

/// Completes "cannot ...".
inline std::string creation_of(memory_kind kind, location place) {
  std::string action = std::string{"create a "} + name_of(kind) + " pool";
  if (place.type == location::kind::device) action += " on device " + std::to_string(place.id);
  if (place.type == location::kind::numa) action += " on NUMA node " + std::to_string(place.id);
  return action;
}

/// `device` is the GPU that the pool is for. A pinned pool with no `place` goes near it.
inline native_pool create_native_pool(memory_kind kind, location place, int device,
                                      const memory_pool_properties& properties) {
  const std::string action = creation_of(kind, place);
  if (place.type == location::kind::numa) require_node(place.id, action);
  if (kind == memory_kind::managed) {
    if (const std::string reason = why_no_managed_pools(); !reason.empty())
      unsupported(action, reason + use_plain);
    if (properties.allocation_handle_type != cudaMemHandleTypeNone) {
      refuse(action, "managed pools cannot be shared: allocation_handle_type must be cudaMemHandleTypeNone");
    }
  }
  if (place == location::host() && properties.allocation_handle_type != cudaMemHandleTypeNone)
    refuse(action, "a pool on no NUMA node cannot be shared: name a node, or leave the place out");
  check_properties(properties, device, action);
  if (kind == memory_kind::pinned && place == location::none()) {
    return create_nearest_pinned(device, properties, action);
  }
  if (kind == memory_kind::pinned) require_pinned_pools(device, place, action);
  return create_at(kind, place, device, properties, action);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
