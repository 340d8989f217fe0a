// What makes a pool's handle a `cuda::mr` resource.
#pragma once

#include <cupool/detail/adapters/pool_calls.hpp>
#include <cupool/detail/base/version.hpp>
#include <cupool/detail/hit/null_stream.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The methods of the resources, which describe them. A pool belongs to no file, so the null stream means
/// what it does in the calling one.
template <class Pool, class... Properties>
class allocating : public cccl_queries<Pool, Properties...>, public with_property<Pool, Properties>... {
 public:
  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = default_alignment,
                               null_stream meaning = null_stream_here) const {
    return ref().allocate(meaning.resolve(stream.get()), bytes, alignment);
  }
  [[nodiscard]] void* try_allocate(cuda::stream_ref stream, std::size_t bytes,
                                   std::size_t alignment = default_alignment,
                                   null_stream meaning = null_stream_here) const {
    return try_allocate_in_pool(ref(), block_tag::none, meaning.resolve(stream.get()), bytes, alignment);
  }
  void deallocate(cuda::stream_ref stream, void* pointer, std::size_t bytes,
                  std::size_t /*alignment*/ = default_alignment,
                  null_stream meaning = null_stream_here) const noexcept {
    ref().deallocate(meaning.resolve(stream.get()), pointer, bytes);
  }
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return ref().allocate(nullptr, bytes, alignment);
  }
  void deallocate_sync(void* pointer, std::size_t bytes,
                       std::size_t /*alignment*/ = default_alignment) const noexcept {
    ref().deallocate(nullptr, pointer, bytes);
  }

  // The names of CCCL 2.8 and 3.0.
  [[nodiscard]] void* allocate_async(std::size_t bytes, std::size_t alignment, cuda::stream_ref stream,
                                     null_stream meaning = null_stream_here) const {
    return allocate(stream, bytes, alignment, meaning);
  }
  [[nodiscard]] void* allocate_async(std::size_t bytes, cuda::stream_ref stream,
                                     null_stream meaning = null_stream_here) const {
    return allocate(stream, bytes, default_alignment, meaning);
  }
  void deallocate_async(void* pointer, std::size_t bytes, std::size_t alignment, cuda::stream_ref stream,
                        null_stream meaning = null_stream_here) const noexcept {
    deallocate(stream, pointer, bytes, alignment, meaning);
  }
  void deallocate_async(void* pointer, std::size_t bytes, cuda::stream_ref stream,
                        null_stream meaning = null_stream_here) const noexcept {
    deallocate(stream, pointer, bytes, default_alignment, meaning);
  }
  [[nodiscard]] void* allocate(std::size_t bytes, std::size_t alignment = default_alignment) const {
    return allocate_sync(bytes, alignment);
  }
  CUPOOL_DETAIL_NEEDS_STREAM_SINCE_3_1 void deallocate(void* pointer, std::size_t bytes,
                                                       std::size_t alignment) const noexcept {
    deallocate_sync(pointer, bytes, alignment);
  }
  CUPOOL_DETAIL_NEEDS_STREAM void deallocate(void* pointer, std::size_t bytes) const noexcept {
    deallocate_sync(pointer, bytes);
  }

  void* allocate(std::nullptr_t, std::size_t) const = delete;

 private:
  [[nodiscard]] const pool_ref& ref() const noexcept { return ref_of(static_cast<const Pool&>(*this)); }
};

}  // namespace detail
CUPOOL_END_NAMESPACE
