// Creating the driver's pools, and explaining why one cannot be created.
#pragma once

#include <algorithm>
#include <cupool/detail/driver/context.hpp>
#include <cupool/properties.hpp>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

enum class pool_kind { device, pinned, managed };

struct native_pool {
  CUmemoryPool handle;
  location place;
};

struct pool_lifecycle {
  static constexpr const char* process_wide_name = "pool lifecycle";

  std::mutex mutex;
};

/// Held while a pool is created, destroyed, exported or imported: doing these at once has crashed the driver.
inline std::mutex& pool_lifecycle_mutex() noexcept { return process_wide<pool_lifecycle>().mutex; }

// CUDA 12's headers lack these names, but a program built with them may run on a CUDA 13 driver.
inline constexpr int managed_allocation_type = 2;
inline constexpr int first_driver_with_managed_pools = 13000;
inline constexpr int first_driver_with_host_pools = 13000;
inline constexpr int host_pools_attribute = 144;

inline int device_attribute(CUdevice_attribute attribute, int device) {
  int value = 0;
  driver().device_attribute.checked(&value, attribute, device);
  return value;
}

inline int driver_version() {
  int version = 0;
  driver().version.checked(&version);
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

[[noreturn]] inline void refuse(const std::string& action, const std::string& reason) {
  throw std::invalid_argument{"cupool: cannot " + action + ": " + reason};
}

[[noreturn]] inline void unsupported(const std::string& action, const std::string& reason) {
  throw cuda_error{cudaErrorNotSupported, "cupool: cannot " + action + ": " + reason};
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
                          (place.type == location::kind::numa ? " on NUMA nodes" : ""));
}

inline void check_properties(const memory_pool_properties& properties, int device,
                             const std::string& action) {
  const std::string initial =
      "initial_pool_size " + std::to_string(properties.initial_pool_size) + " exceeds ";
  if (properties.max_pool_size != 0 && properties.initial_pool_size > properties.max_pool_size) {
    refuse(action, initial + "max_pool_size " + std::to_string(properties.max_pool_size));
  }
  if (properties.initial_pool_size > properties.release_threshold) {
    refuse(action, initial + "release_threshold " + std::to_string(properties.release_threshold) +
                       ", so the memory would be released at once");
  }
  if (device_attribute(CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED, device) == 0) {
    unsupported(action, "device " + std::to_string(device) + " does not support memory pools");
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

inline CUresult try_create(native_pool& pool, pool_kind kind, const memory_pool_properties& properties) {
  CUmemPoolProps request{};
  request.handleTypes = static_cast<CUmemAllocationHandleType>(properties.allocation_handle_type);
  request.location.id = pool.place.id;
  if (pool.place.type == location::kind::device) request.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  if (pool.place.type == location::kind::host) request.location.type = CU_MEM_LOCATION_TYPE_HOST;
  if (pool.place.type == location::kind::numa) request.location.type = CU_MEM_LOCATION_TYPE_HOST_NUMA;
  if (kind == pool_kind::managed) {
    request.allocType = static_cast<CUmemAllocationType>(managed_allocation_type);  // These refuse a maxSize.
  } else {
    request.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
    request.maxSize = properties.max_pool_size;
  }
  const std::lock_guard lock{pool_lifecycle_mutex()};
  return driver().pool_create(&pool.handle, &request);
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

inline native_pool create(pool_kind kind, location place, const memory_pool_properties& properties,
                          const std::string& action) {
  native_pool pool{nullptr, place};
  check_created(try_create(pool, kind, properties), properties, action);
  return pool;
}

/// The node nearest `device`; failing that, any node; failing that, host memory on no particular node.
inline native_pool create_nearest_pinned(int device, const memory_pool_properties& properties,
                                         const std::string& action) {
  std::vector<location> places;
  const int nearest = device_attribute(CU_DEVICE_ATTRIBUTE_HOST_NUMA_ID, device);
  if (nearest >= 0) places.push_back(location::numa(nearest));
  for (const int node : numa_nodes()) {
    if (node != nearest) places.push_back(location::numa(node));
  }
  if (!reaches_pinned_pools(device, location::numa(0))) places.clear();
  if (properties.allocation_handle_type == cudaMemHandleTypeNone &&
      reaches_pinned_pools(device, location::host())) {
    places.push_back(location::host());
  }
  if (places.empty()) require_pinned_pools(device, location::numa(0), action);

  CUresult first_refusal = CUDA_SUCCESS;
  for (const location place : places) {
    native_pool pool{nullptr, place};
    const CUresult result = try_create(pool, pool_kind::pinned, properties);
    if (result == CUDA_SUCCESS) return pool;
    if (first_refusal == CUDA_SUCCESS) first_refusal = result;
  }
  check_created(first_refusal, properties, action);
  unsupported(action, "this machine lists no NUMA node");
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

/// Completes "cannot ...".
inline std::string creation_of(pool_kind kind, location place) {
  std::string action = kind == pool_kind::device   ? "create a device pool"
                       : kind == pool_kind::pinned ? "create a pinned pool"
                                                   : "create a managed pool";
  if (place.type == location::kind::device) action += " on device " + std::to_string(place.id);
  if (place.type == location::kind::numa) action += " on NUMA node " + std::to_string(place.id);
  return action;
}

/// `device` is the GPU that the pool is for. A pinned pool with no `place` goes near it.
inline native_pool create_native_pool(pool_kind kind, location place, int device,
                                      const memory_pool_properties& properties) {
  const std::string action = creation_of(kind, place);
  if (place.type == location::kind::numa) require_node(place.id, action);
  if (kind == pool_kind::managed) {
    if (const std::string reason = why_no_managed_pools(); !reason.empty()) unsupported(action, reason);
    if (properties.allocation_handle_type != cudaMemHandleTypeNone) {
      refuse(action, "managed pools cannot be shared: allocation_handle_type must be cudaMemHandleTypeNone");
    }
  }
  check_properties(properties, device, action);
  if (kind == pool_kind::pinned && place == location::none()) {
    return create_nearest_pinned(device, properties, action);
  }
  if (kind == pool_kind::pinned) require_pinned_pools(device, place, action);
  return create(kind, place, properties, action);
}

inline CUmemLocation device_location(int device) noexcept {
  CUmemLocation where{};
  where.type = CU_MEM_LOCATION_TYPE_DEVICE;
  where.id = device;
  return where;
}

inline CUresult try_set_access(CUmemoryPool pool, int device, bool granted) noexcept {
  const CUmemAccessDesc access{device_location(device),
                               granted ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE : CU_MEM_ACCESS_FLAGS_PROT_NONE};
  return driver().pool_set_access(pool, &access, 1);
}

inline void set_access(CUmemoryPool pool, int device, bool granted) {
  if (const CUresult result = try_set_access(pool, device, granted)) {
    throw_cuda_error(result, driver().pool_set_access.symbol);
  }
}

inline bool has_access(CUmemoryPool pool, int device) {
  CUmemLocation where = device_location(device);
  CUmemAccess_flags flags{};
  driver().pool_access.checked(&flags, pool, &where);
  return flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
}

/// The other devices that can reach a device pool.
inline std::vector<int> peers_of(CUmemoryPool pool, int owner) {
  std::vector<int> peers;
  for (int device = device_count(); device-- > 0;) {
    if (device != owner && has_access(pool, device)) peers.push_back(device);
  }
  return peers;
}

/// The three reuse policies are `int` to the driver, and the rest have 64 bits.
inline bool is_flag(CUmemPool_attribute attribute) noexcept {
  return attribute < CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
}

inline std::size_t read_attribute(CUmemoryPool pool, CUmemPool_attribute attribute) {
  int flag = 0;
  cuuint64_t size = 0;
  driver().pool_attribute.checked(pool, attribute, is_flag(attribute) ? static_cast<void*>(&flag) : &size);
  return is_flag(attribute) ? static_cast<std::size_t>(flag) : size;
}

inline void write_attribute(CUmemoryPool pool, CUmemPool_attribute attribute, std::size_t value) {
  int flag = value != 0 ? 1 : 0;
  cuuint64_t size = value;
  driver().pool_set_attribute.checked(pool, attribute,
                                      is_flag(attribute) ? static_cast<void*>(&flag) : &size);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
