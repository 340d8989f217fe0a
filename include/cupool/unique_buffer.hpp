// An owning array in stream-ordered memory.
#pragma once

#include <cstddef>
#include <cuda/std/mdspan>
#include <cuda/std/span>
#include <cupool/detail/adapters/buffer_source.hpp>
#include <cupool/detail/adapters/elements.hpp>
#include <cupool/resources.hpp>
#include <type_traits>
#include <utility>

CUPOOL_BEGIN_NAMESPACE

/// Uninitialised elements from any resource, freed in the order of the buffer's stream. That
/// stream must exist until then. The buffer keeps its pool alive.
///
/// With a resource that is not cupool's, `record_use` and `record_stream` make the buffer's stream wait for
/// the other. If that resource has no stream-ordered methods, a free synchronises, and cannot be captured.
///
/// If a change of capacity throws, the elements are intact, but `data()` may have changed. On pages, a buffer
/// above 1 MiB is copied only if:
/// - its stream is capturing, or has cached other memory that fits while the adjacent memory does not;
/// - it must move, and whole pages make up less than 16 MiB or less than half of it;
/// - it must move or shrink while a recorded stream may use it, or grow while its earlier stream may.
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

  /// On the default stream. If it grows, that is from the default pool of the device that is then current.
  unique_buffer(detail::null_stream meaning = detail::null_stream_here) noexcept : source_{meaning} {}

  /// From the current device's default pool.
  unique_buffer(cuda::stream_ref stream, size_type count,
                detail::null_stream meaning = detail::null_stream_here)
      : source_{meaning}, stream_{stream.get()} {
    source_.choose_default();
    start(count);
  }

  /// Usable by work that is queued on `stream` afterwards. `resource` is a pool, or any `cuda::mr` resource
  /// or reference. The buffer keeps a copy; one that cannot be copied or moved in must outlive the buffer.
  template <class Resource>
  unique_buffer(cuda::stream_ref stream, Resource&& resource, size_type count,
                detail::null_stream meaning = detail::null_stream_here)
      : source_{std::forward<Resource>(resource), meaning}, stream_{stream.get()} {
    start(count);
  }

  unique_buffer(unique_buffer&& other) noexcept : source_{std::move(other.source_)} { take_elements(other); }
  unique_buffer& operator=(unique_buffer&& other) noexcept {
    if (this != &other) {
      free_elements();
      source_ = std::move(other.source_);
      take_elements(other);
    }
    return *this;
  }
  ~unique_buffer() { free_elements(); }

  /// Frees the elements on `stream()`, and lets go of the resource. It cannot grow again after that.
  void reset() noexcept {
    free_elements();
    source_.let_go();
    data_ = nullptr;
    size_ = capacity_ = 0;
  }

  // These three keep the elements, in the order of `stream()`, and leave new ones uninitialised. When they
  // change the capacity, they invalidate pointers. If they throw, the elements are intact, but may have moved
  // too.

  void resize(size_type count) {
    reserve(count);
    size_ = count;
  }

  /// Takes exactly that many, if it has fewer.
  void reserve(size_type count) {
    if (count > capacity_) reallocate(count);
  }

  void shrink_to_fit() {
    if (size_ != capacity_) reallocate(size_);
  }

  [[nodiscard]] T* data() noexcept { return static_cast<T*>(data_); }
  [[nodiscard]] const T* data() const noexcept { return static_cast<const T*>(data_); }
  [[nodiscard]] size_type size() const noexcept { return size_; }
  [[nodiscard]] size_type size_bytes() const noexcept { return size_ * sizeof(T); }
  [[nodiscard]] size_type capacity() const noexcept { return capacity_; }
  [[nodiscard]] bool empty() const noexcept { return size_ == 0; }

  [[nodiscard]] iterator begin() noexcept { return data(); }
  [[nodiscard]] iterator end() noexcept { return data() + size_; }
  [[nodiscard]] const_iterator begin() const noexcept { return data(); }
  [[nodiscard]] const_iterator end() const noexcept { return data() + size_; }

  [[nodiscard]] cuda::std::span<T> span() noexcept { return {data(), size_}; }
  [[nodiscard]] cuda::std::span<const T> span() const noexcept { return {data(), size_}; }

  /// A row-major view of the first elements. Throws `std::invalid_argument` if the shape does not fit.
  template <class... Extents>
  [[nodiscard]] auto mdspan(Extents... extents) {
    return view(data(), extents...);
  }
  template <class... Extents>
  [[nodiscard]] auto mdspan(Extents... extents) const {
    return view(data(), extents...);
  }

  [[nodiscard]] cuda::stream_ref stream() const noexcept { return stream_; }

  /// Makes `next` wait for the work now queued on `stream()`, and binds the buffer to it. The CPU does not
  /// wait, and the old stream may be destroyed at once. A buffer with no memory is only bound.
  void set_stream(cuda::stream_ref next) {
    if (data_ != nullptr && next.get() != stream_) source_.order(stream_, next.get());
    stream_ = next.get();
  }

  /// Binds the buffer to `next` without touching the old stream, which may be gone. The caller vouches that
  /// the old stream's work on the buffer has ended, or that `next` waits for it.
  void set_stream_unordered(cuda::stream_ref next) noexcept { stream_ = next.get(); }

  /// Reuse also waits for what `other` has queued now. `other` is never touched again.
  void record_use(cuda::stream_ref other) const {
    if (data_ != nullptr) source_.record_use(data_, stream_, other.get());
  }

  /// Reuse also waits for what `other` has queued when the buffer is freed, under the resource's rules for
  /// that. Call it again after a change of capacity.
  void record_stream(cuda::stream_ref other) const {
    if (data_ != nullptr) source_.record_stream(data_, other.get());
  }

 private:
  void* allocate(size_type count) {
    return count != 0 ? source_.allocate(stream_, detail::bytes_of<T>(count), alignof(T)) : nullptr;
  }

  void start(size_type count) {
    data_ = allocate(count);
    size_ = capacity_ = count;
  }

  void free_elements() noexcept {
    if (data_ != nullptr) source_.deallocate(stream_, data_, capacity_ * sizeof(T), alignof(T));
  }

  void take_elements(unique_buffer& other) noexcept {
    stream_ = other.stream_;
    data_ = std::exchange(other.data_, nullptr);
    size_ = std::exchange(other.size_, 0);
    capacity_ = std::exchange(other.capacity_, 0);
  }

  void reallocate(size_type count) {
    const std::size_t bytes = detail::bytes_of<T>(count);
    if (data_ == nullptr || !source_.resize(stream_, data_, capacity_ * sizeof(T), bytes, alignof(T))) {
      void* const fresh = allocate(count);
      try {
        source_.copy(stream_, fresh, data_, size_bytes());
      } catch (...) {
        source_.deallocate(stream_, fresh, bytes, alignof(T));
        throw;
      }
      free_elements();
      data_ = fresh;
    }
    capacity_ = count;
  }

  template <class Element, class... Extents>
  auto view(Element* first, Extents... extents) const {
    static_assert(sizeof...(Extents) > 0 && (std::is_integral_v<Extents> && ...),
                  "cupool: mdspan takes one integer for each dimension");
    detail::require_shape_fits(size_, extents...);
    using shape = cuda::std::dextents<size_type, sizeof...(Extents)>;
    return cuda::std::mdspan<Element, shape>{first, static_cast<size_type>(extents)...};
  }

  detail::buffer_source source_;
  cudaStream_t stream_ = nullptr;
  void* data_ = nullptr;
  size_type size_ = 0;
  size_type capacity_ = 0;
};

CUPOOL_END_NAMESPACE
