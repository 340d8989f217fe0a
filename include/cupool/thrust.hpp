// Thrust's vectors and algorithms on cupool. Needs a CUDA compiler.
#pragma once

#include <cuda_runtime_api.h>
#include <thrust/device_ptr.h>
#include <thrust/device_vector.h>
#include <thrust/execution_policy.h>
#include <thrust/host_vector.h>
#include <thrust/system/cuda/execution_policy.h>
#include <thrust/universal_vector.h>

#include <cstddef>
#include <cstdint>
#include <cupool/cupool.hpp>
#include <cupool/detail/adapters/elements.hpp>
#include <cupool/detail/adapters/runtime.hpp>
#include <cupool/detail/adapters/stream_resource.hpp>
#include <iterator>
#include <nv/target>
#include <type_traits>

CUPOOL_BEGIN_NAMESPACE

/// An allocator for Thrust's vectors, bound to a stream that must outlive their storage.
///
/// Storage is freed in the order of that stream. Thrust fills and copies elements on the default stream or on
/// the CPU, and waits for that itself; so before it does, this allocator waits for its own stream.
template <class T, class Resource = device_memory_resource>
class thrust_allocator {
  // Without the parentheses, nvcc misreads the comma in C++20.
  static constexpr bool on_host = (cuda::has_property<Resource, cuda::mr::host_accessible>);

  // The pointer type decides where an algorithm without a policy runs: on the CPU only for pinned memory.
  template <class U>
  using pointer_to =
      std::conditional_t<std::is_base_of_v<pinned_memory_resource, Resource>, U*,
                         std::conditional_t<on_host, thrust::universal_ptr<U>, thrust::device_ptr<U>>>;

 public:
  using value_type = T;
  using pointer = pointer_to<T>;
  using const_pointer = pointer_to<const T>;
  using reference = typename std::iterator_traits<pointer>::reference;
  using const_reference = typename std::iterator_traits<const_pointer>::reference;
  using size_type = std::size_t;
  using difference_type = std::ptrdiff_t;
  using system_type = typename thrust::iterator_system<pointer>::type;

  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;
  // When a copy assignment changes the pool, Thrust destroys the old elements twice.
  using propagate_on_container_copy_assignment = std::is_trivially_destructible<T>;

  template <class U>
  struct rebind {
    using other = thrust_allocator<U, Resource>;
  };

  thrust_allocator(const Resource& resource = Resource{}, cuda::stream_ref stream = cudaStream_t{})
      : source_{resource, stream.get()} {}
  explicit thrust_allocator(cuda::stream_ref stream, const Resource& resource = Resource{})
      : source_{resource, stream.get()} {}
  template <class U>
  thrust_allocator(const thrust_allocator<U, Resource>& other)
      : source_{other.resource(), other.stream().get()} {}

  thrust_allocator(const thrust_allocator&) = default;
  thrust_allocator(thrust_allocator&&) noexcept = default;
  thrust_allocator& operator=(thrust_allocator&&) noexcept = default;

  /// Waits for both streams: this is all that an allocator sees of a copy assignment within capacity.
  __host__ __device__ thrust_allocator& operator=(const thrust_allocator& other) noexcept {
    NV_IF_TARGET(NV_IS_HOST, (wait(); other.wait();))
    source_ = other.source_;
    return *this;
  }

  [[nodiscard]] pointer allocate(size_type count) const {
    const std::size_t bytes = detail::bytes_of<T>(count);
    void* block = source_.allocate(bytes, alignof(T));
    if (const cudaError_t status = wait(); status != cudaSuccess) {
      source_.deallocate(block, bytes, alignof(T));
      detail::check_runtime(status, "cudaStreamSynchronize");
    }
    return pointer{static_cast<T*>(block)};
  }

  void deallocate(pointer block, size_type count) const noexcept {
    source_.deallocate(thrust::raw_pointer_cast(block), count * sizeof(T), alignof(T));
  }

  /// Thrust calls this before it constructs or destroys elements, also when it allocates nothing. A failed
  /// wait stays in the runtime's last error, where Thrust finds it.
  __host__ __device__ system_type& system() noexcept {
    NV_IF_TARGET(NV_IS_HOST, (wait();))
    return system_;
  }

  __host__ __device__ size_type max_size() const noexcept { return PTRDIFF_MAX / sizeof(T); }
  const Resource& resource() const noexcept { return source_.resource(); }
  cuda::stream_ref stream() const noexcept { return source_.stream(); }

  template <class U>
  bool operator==(const thrust_allocator<U, Resource>& other) const noexcept {
    return resource() == other.resource();
  }
  template <class U>
  bool operator!=(const thrust_allocator<U, Resource>& other) const noexcept {
    return !(*this == other);
  }

 private:
  cudaError_t wait() const noexcept {
    cudaStream_t handle = stream_of(resource(), stream());
    // CUDA itself orders the default streams with Thrust's work on the GPU.
    if (detail::is_default_stream(handle) && !on_host) return cudaSuccess;
    return detail::driver_usable() ? cudaStreamSynchronize(handle) : cudaSuccess;
  }

  detail::stream_resource<Resource> source_;
  system_type system_;
};

template <class T>
using device_vector = thrust::device_vector<T, thrust_allocator<T>>;
template <class T>
using universal_vector = thrust::universal_vector<T, thrust_allocator<T, managed_memory_resource>>;
template <class T>
using pinned_vector = thrust::host_vector<T, thrust_allocator<T, pinned_memory_resource>>;

/// `thrust::cuda::par.on(stream)` with scratch space from `resource`, allocated and freed on `stream`.
template <class Resource = device_memory_resource>
auto exec_policy(cuda::stream_ref stream = cudaStream_t{}, const Resource& resource = Resource{}) {
  return detail::with_scratch(thrust::cuda::par, stream.get(), resource);
}

/// The same for `thrust::cuda::par_nosync`: an algorithm waits for `stream` only to return a result.
template <class Resource = device_memory_resource>
auto exec_policy_nosync(cuda::stream_ref stream = cudaStream_t{}, const Resource& resource = Resource{}) {
  return detail::with_scratch(thrust::cuda::par_nosync, stream.get(), resource);
}

CUPOOL_END_NAMESPACE
