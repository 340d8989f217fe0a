// Where a buffer's memory comes from: a pool, or anyone's `cuda::mr` resource.
#pragma once

#include <algorithm>
#include <cupool/detail/adapters/stream_calls.hpp>
#include <cupool/resources.hpp>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Someone else's resource. It knows nothing of second streams, so the buffer's own stream waits for them.
class other_resource {
 public:
  /// To be followed at the free of `recorded_block`.
  std::vector<CUstream> recorded;
  const void* recorded_block = nullptr;

  virtual ~other_resource() = default;
  virtual void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) = 0;

  /// If the streams' work cannot be followed, the block is better lost than freed.
  void deallocate(CUstream stream, void* block, std::size_t bytes, std::size_t alignment) noexcept try {
    if (block == recorded_block) {
      for (CUstream other : std::exchange(recorded, {})) order_streams(other, stream, 0);
    }
    give_back(stream, block, bytes, alignment);
  } catch (const std::exception& error) {
    if (driver_usable()) report({block, bytes, error.what()});
  }

 private:
  virtual void give_back(CUstream stream, void* block, std::size_t bytes, std::size_t alignment) = 0;
};

/// `Held` is a resource, or a reference to one that cannot be copied.
template <class Held>
class held_resource final : public other_resource {
 public:
  template <class Given>
  held_resource(std::in_place_t, Given&& resource) : resource_(std::forward<Given>(resource)) {}

  void* allocate(CUstream stream, std::size_t bytes, std::size_t alignment) override {
    if constexpr (!is_ordered) require_eager(stream, "allocate from a synchronous resource", 0);
    return allocate_with(resource_, cuda::stream_ref{stream}, bytes, alignment);
  }

 private:
  static constexpr bool is_ordered = is_stream_resource<std::decay_t<Held>>;

  void give_back(CUstream stream, void* block, std::size_t bytes, std::size_t alignment) override {
    if constexpr (!is_ordered) {
      require_eager(stream, "free to a synchronous resource", 0);
      wait_for_stream(stream, 0);
    }
    deallocate_with(resource_, cuda::stream_ref{stream}, block, bytes, alignment);
  }

  Held resource_;
};

template <class Pool>
std::true_type is_own_resource(const basic_resource<Pool>*);
std::false_type is_own_resource(const void*);

/// Takes streams as the user gave them.
class buffer_source {
 public:
  /// Stands for the default device pool, which it does not ask for before `allocate`.
  explicit buffer_source(null_stream meaning) noexcept : null_stream_{meaning} {}

  template <class Resource>
  buffer_source(Resource&& resource, null_stream meaning) : null_stream_{meaning} {
    using type = std::decay_t<Resource>;
    if constexpr (decltype(is_own_resource(std::declval<type*>()))::value) {
      pool_ = ref_of(resource.pool());
      null_stream_ = null_stream_of(resource);
      scope_ = scope_of(resource);
    } else if constexpr (std::is_base_of_v<memory_pool_base, type>) {
      pool_ = ref_of(resource);
    } else {
      static_assert(is_synchronous_resource<type>,
                    "cupool: a buffer needs a pool, or a cuda::mr resource or reference");
      using held = std::conditional_t<std::is_constructible_v<type, Resource>, type, Resource>;
      other_ = std::make_unique<held_resource<held>>(std::in_place, std::forward<Resource>(resource));
    }
  }

  /// What is left cannot allocate, unless it had not yet asked for the default pool.
  buffer_source(buffer_source&& other) noexcept : null_stream_{other.null_stream_} {
    *this = std::move(other);
  }
  buffer_source& operator=(buffer_source&& other) noexcept {
    null_stream_ = other.null_stream_;
    has_let_go_ = std::exchange(other.has_let_go_, other.has_let_go_ || other.pool_ || other.other_);
    pool_ = std::move(other.pool_);
    scope_ = std::move(other.scope_);
    other_ = std::move(other.other_);
    return *this;
  }
  ~buffer_source() = default;

  /// Another kind of memory would be a worse surprise than an error.
  void let_go() noexcept { const buffer_source gone{std::move(*this)}; }

  void choose_default() {
    if (has_let_go_)
      refuse("grow a buffer that was reset or moved from", "it has no resource: assign it a new buffer");
    pool_ = default_pool(memory_kind::device, default_device());
  }

  /// `bytes` is not zero.
  void* allocate(cudaStream_t stream, std::size_t bytes, std::size_t alignment) {
    if (other_) return other_->allocate(resolve(stream), bytes, alignment);
    if (!pool_) choose_default();
    return allocate_in_pool(pool_, scope_.tag(), resolve(stream), bytes, alignment);
  }

  void deallocate(cudaStream_t stream, void* block, std::size_t bytes, std::size_t alignment) noexcept {
    if (other_) return other_->deallocate(resolve(stream), block, bytes, alignment);
    pool_.deallocate(resolve(stream), block, bytes);
  }

  /// A block that is resized keeps only its place in its page.
  bool resize(cudaStream_t stream, void*& block, std::size_t old_bytes, std::size_t bytes,
              std::size_t alignment) {
    return pool_ && alignment <= zone &&
           resize_in_pool(pool_, scope_.tag(), resolve(stream), block, old_bytes, bytes);
  }

  void copy(cudaStream_t stream, void* to, const void* from, std::size_t bytes) const {
    if (bytes != 0) copy_in_order(resolve(stream), to, from, bytes, device());
  }

  void order(cudaStream_t earlier, cudaStream_t later) const {
    order_streams(resolve(earlier), resolve(later), device());
  }

  void record_use(const void* block, cudaStream_t own, cudaStream_t other) const {
    pool_ ? record_use_in_pool(pool_, block, resolve(other)) : order(other, own);
  }

  void record_stream(const void* block, cudaStream_t other) const {
    if (pool_) return record_stream_in_pool(pool_, block, resolve(other));
    if (resolve(other) == CU_STREAM_PER_THREAD)
      refuse("record cudaStreamPerThread",
             "it names another stream on the thread that frees: call record_use");
    other_->recorded_block = block;
    std::vector<CUstream>& all = other_->recorded;
    if (std::count(all.begin(), all.end(), resolve(other)) == 0) all.push_back(resolve(other));
  }

 private:
  [[nodiscard]] CUstream resolve(cudaStream_t stream) const noexcept { return null_stream_.resolve(stream); }
  [[nodiscard]] int device() const { return pool_ ? device_of_pool(pool_) : 0; }

  pool_ref pool_;
  std::unique_ptr<other_resource> other_;
  null_stream null_stream_;
  scope_ref scope_;
  bool has_let_go_ = false;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
