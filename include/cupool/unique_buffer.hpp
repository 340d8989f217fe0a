// An owning array in stream-ordered memory.
#pragma once

#include <cstddef>
#include <cuda/std/mdspan>
#include <cuda/std/span>
#include <cupool/detail/adapters/elements.hpp>
#include <cupool/resources.hpp>
#include <memory>
#include <type_traits>
#include <utility>

CUPOOL_BEGIN_NAMESPACE

/// Uninitialised elements from any of the three resources, freed in the order of the buffer's stream. That
/// stream must exist until then. The buffer keeps its pool alive.
///
/// As a contiguous range, it converts to `cuda::std::span`.
template <class T>
class unique_buffer {
  static_assert(std::is_trivially_copyable_v<T>,
                "cupool: unique_buffer runs no constructors or destructors, so T must be trivially copyable");

 public:
  using value_type = T;
  using size_type = std::size_t;
  using iterator = T*;
  using const_iterator = const T*;

  unique_buffer() noexcept = default;

  /// Usable by work that is queued on `stream` afterwards.
  template <class Pool>
  unique_buffer(cuda::stream_ref stream, const detail::basic_resource<Pool>& resource, size_type count)
      : pool_{detail::interface_of(resource.pool())},
        null_stream_{null_stream_of(resource)},
        stream_{stream.get()},
        data_{static_cast<T*>(resource.allocate(stream, detail::bytes_of<T>(count), alignof(T)))},
        size_{count} {}

  unique_buffer(unique_buffer&& other) noexcept { take(other); }
  unique_buffer& operator=(unique_buffer&& other) noexcept {
    if (this != &other) {
      reset();
      take(other);
    }
    return *this;
  }
  ~unique_buffer() { reset(); }

  /// Frees the elements on `stream()`, and lets go of the pool.
  void reset() noexcept {
    if (!empty()) detail::deallocate_to(*pool_, null_stream_.resolve(stream_), data_, size_bytes());
    pool_.reset();
    data_ = nullptr;
    size_ = 0;
  }

  [[nodiscard]] T* data() noexcept { return data_; }
  [[nodiscard]] const T* data() const noexcept { return data_; }
  [[nodiscard]] size_type size() const noexcept { return size_; }
  [[nodiscard]] size_type size_bytes() const noexcept { return size_ * sizeof(T); }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }

  [[nodiscard]] iterator begin() noexcept { return data_; }
  [[nodiscard]] iterator end() noexcept { return data_ + size_; }
  [[nodiscard]] const_iterator begin() const noexcept { return data_; }
  [[nodiscard]] const_iterator end() const noexcept { return data_ + size_; }

  [[nodiscard]] cuda::std::span<T> span() noexcept { return {data_, size_}; }
  [[nodiscard]] cuda::std::span<const T> span() const noexcept { return {data_, size_}; }

  /// A row-major view of the first elements. Throws `std::invalid_argument` if the shape does not fit.
  template <class... Extents>
  [[nodiscard]] auto mdspan(Extents... extents) {
    return view(data_, extents...);
  }
  template <class... Extents>
  [[nodiscard]] auto mdspan(Extents... extents) const {
    return view(data(), extents...);
  }

  [[nodiscard]] cuda::stream_ref stream() const noexcept { return stream_; }

  /// Makes `next` wait for the work now queued on `stream()`, and binds the buffer to it. The CPU does not
  /// wait, and the old stream may be destroyed at once. An empty buffer is only bound.
  void set_stream(cuda::stream_ref next) {
    if (!empty() && next.get() != stream_) {
      detail::with_known_layout(*pool_).order_streams(null_stream_.resolve(stream_),
                                                      null_stream_.resolve(next.get()));
    }
    stream_ = next.get();
  }

  /// Binds the buffer to `next` without touching the old stream, which may be gone. The caller vouches that
  /// the old stream's work on the buffer has ended, or that `next` waits for it.
  void set_stream_unordered(cuda::stream_ref next) noexcept { stream_ = next.get(); }

  /// Reuse also waits for what `other` has queued now. `other` is never touched again.
  void record_use(cuda::stream_ref other) const {
    if (!empty()) pool_->record_use(data_, null_stream_.resolve(other.get()));
  }

  /// Reuse also waits for what `other` has queued when the buffer is freed, under the resource's rules for
  /// that.
  void record_stream(cuda::stream_ref other) const {
    if (!empty()) pool_->record_stream(data_, null_stream_.resolve(other.get()));
  }

 private:
  void take(unique_buffer& other) noexcept {
    pool_ = std::move(other.pool_);
    null_stream_ = other.null_stream_;
    stream_ = other.stream_;
    data_ = std::exchange(other.data_, nullptr);
    size_ = std::exchange(other.size_, 0);
  }

  template <class Element, class... Extents>
  auto view(Element* first, Extents... extents) const {
    static_assert(sizeof...(Extents) > 0 && (std::is_integral_v<Extents> && ...),
                  "cupool: mdspan takes one integer for each dimension");
    detail::require_shape_fits(size_, extents...);
    using shape = cuda::std::dextents<size_type, sizeof...(Extents)>;
    return cuda::std::mdspan<Element, shape>{first, static_cast<size_type>(extents)...};
  }

  std::shared_ptr<detail::pool_interface> pool_;
  detail::null_stream null_stream_ = detail::legacy_null_stream;  ///< The resource's.
  cudaStream_t stream_ = nullptr;
  T* data_ = nullptr;
  size_type size_ = 0;
};

CUPOOL_END_NAMESPACE
