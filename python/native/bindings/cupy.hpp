// CuPy's two allocators. Its C hooks carry no stream, so these are Python callables. They use only CuPy's
// public names.
#pragma once

#include <bitset>
#include <chrono>

#include "framework_pools.hpp"

namespace cupool::python {

/// Never destroyed, since CuPy's memory can outlast everything else.
class cupy_allocator {
 public:
  /// `source` is the module `_cupy_memory`.
  explicit cupy_allocator(const nb::object& source)
      : source_{source},
        current_stream_{source.attr("current_stream")},
        stream_type_{source.attr("Stream")},
        memory_type_{source.attr("UnownedMemory")},
        pointer_type_{source.attr("MemoryPointer")},
        pinned_pointer_type_{source.attr("PinnedMemoryPointer")} {}

  /// Usable by the CPU at once. Its reuse waits for the stream that is current when it is freed.
  struct pinned_memory {
    pinned_memory(const cupy_allocator& from, std::size_t bytes) : allocator{from}, size{bytes} {}
    pinned_memory(const pinned_memory&) = delete;
    pinned_memory& operator=(const pinned_memory&) = delete;
    ~pinned_memory() {
      if (pointer == nullptr) return;
      if (is_finalizing() || !detail::driver_usable()) {
        detail::note_late_free(pointer);
        return;
      }
      const nb::error_scope unwinding;
      try {
        CUstream stream = allocator.handle_of(allocator.current_stream_(pool->device()));
        pool->deallocate(stream, pointer, size, without_gil);
      } catch (const std::exception& failure) {
        detail::report({pointer, size, failure.what()});
      }
    }

    const cupy_allocator& allocator;
    std::size_t size;
    framework_pool* pool = nullptr;
    void* pointer = nullptr;
  };

  nb::object allocate_device(std::size_t bytes) {
    const int device = current_device();
    const nb::int_ device_object{device};
    nb::object stream = current_stream_(device_object);
    const torch_stream on{handle_of(stream), device, /*lasts=*/stream.type().is(stream_type_)};
    auto made = std::make_unique<array_memory>(std::move(stream));
    if (bytes != 0) {
      try_twice("OutOfMemoryError", [&](overflow to_host) {
        made->pool = &shared_pool(memory_kind::device, device);
        if (!used_.test(device)) note_first_use(*made->pool);
        made->is_tagged = own_tagging.tag != nullptr && made->pool->pool().pages() != nullptr;
        const auto with_tag = [&] {
          return the_torch_engine().device(device).allocate_tagged(own_tagging.tag, on.handle, bytes,
                                                                   to_host);
        };
        made->pointer = made->is_tagged ? without_gil(with_tag)
                                        : made->pool->allocate_loosely(on, bytes, to_host, without_gil);
      });
    }
    const nb::capsule owner{made.get(),
                            [](void* ended) noexcept { delete static_cast<array_memory*>(ended); }};
    const void* const pointer = made.release()->pointer;
    return pointer_type_(memory_type_(address_of(pointer), bytes, owner, device_object), 0);
  }

  nb::object allocate_pinned(std::size_t bytes) const {
    auto made = std::make_unique<pinned_memory>(*this, bytes);
    if (bytes != 0) {
      try_twice("PinnedOutOfMemoryError", [&](overflow /*to_host*/) {
        made->pool = &shared_pool(memory_kind::pinned, current_device());
        made->pointer = made->pool->allocate_sync(bytes, without_gil);
      });
    }
    return pinned_pointer_type_(nb::cast(made.release(), nb::rv_policy::take_ownership), 0);
  }

 private:
  struct array_memory {
    explicit array_memory(nb::object kept) : stream_object{std::move(kept)} {}
    array_memory(const array_memory&) = delete;
    array_memory& operator=(const array_memory&) = delete;
    ~array_memory() {
      if (pointer == nullptr) return;
      if (is_finalizing()) {
        detail::note_late_free(pointer);
        return;
      }
      try {
        is_tagged ? without_gil([&] { static_cast<void>(the_torch_engine().free(pointer, {})); })
                  : pool->deallocate_loosely(pointer, without_gil);
      } catch (const std::exception& failure) {
        detail::report({pointer, 0, failure.what()});
      }
    }

    nb::object stream_object;  ///< The cycle collector cannot see this, and so cannot end the stream first.
    framework_pool* pool = nullptr;
    void* pointer = nullptr;
    bool is_tagged = false;
  };

  /// Gives the thread a context if it has none, as cudaMalloc would. Borrowing one for each call is slow.
  [[nodiscard]] int current_device() const {
    if (!detail::driver_started() || !detail::driver_usable()) without_gil(detail::load_driver);
    if (detail::is_current_device(0)) return 0;
    const int device = detail::current_device();
    if (device == 0) source_.attr("set_device")(0);
    return device;
  }

  [[nodiscard]] CUstream handle_of(const nb::object& stream) const {
    return stream_at(nb::cast<std::uintptr_t>(nb::getattr(stream, ptr_name_)));
  }

  /// Like CuPy's own pool, frees the arrays in reference cycles before it gives up. It also does before it
  /// overflows, as far as that takes a small part of the time.
  template <class Attempt>
  void try_twice(const char* error, Attempt attempt) const {
    using clock = std::chrono::steady_clock;
    constexpr int time_per_collection = 20;
    if (has_collected_ && clock::now() >= next_collection_) has_collected_ = false;
    try {
      return attempt(has_collected_ ? overflow::allowed : overflow::forbidden);
    } catch (const out_of_memory&) {
      const clock::time_point start = clock::now();
      nb::module_::import_("gc").attr("collect")();
      next_collection_ = start + (clock::now() - start) * time_per_collection;
      has_collected_ = true;
    }
    try {
      attempt(overflow::allowed);
    } catch (const out_of_memory& failure) {
      PyErr_SetObject(source_.attr(error).ptr(), text_of(failure).ptr());
      throw nb::python_error{};
    }
  }

  void note_first_use(const framework_pool& pool) {
    if (const auto limit = nb::cast<std::size_t>(source_.attr("limit_from_environment")()))
      without_gil([&] { pool.pool().set_capacity(std::min(limit, pool.pool().capacity())); });
    used_.set(pool.device());
    pools().for_each(memory_kind::device, [&](const framework_pool& other) {
      const bool plain = pool.pool().backing() == backing::plain && other.pool().backing() == backing::plain;
      const auto reach_each_other = [&] {
        return pool.pool().is_accessible_from(other.device()) &&
               other.pool().is_accessible_from(pool.device());
      };
      if (&other != &pool && used_.test(other.device()) && !plain && !without_gil(reach_each_other))
        source_.attr("warn_of_copies")(other.device(), pool.device());
    });
  }

  nb::object source_, current_stream_, stream_type_, memory_type_, pointer_type_, pinned_pointer_type_;
  nb::object ptr_name_ = nb::steal(PyUnicode_InternFromString("ptr"));
  std::bitset<most_devices> used_;
  mutable bool has_collected_ = false;  ///< Lately.
  mutable std::chrono::steady_clock::time_point next_collection_;
};

/// A capture of one of CuPy's streams, from before its beginning until this ends.
class cupy_capture {
 public:
  explicit cupy_capture(int device) {
    framework_pool& pool = shared_pool(memory_kind::device, device);
    open_ = without_gil([&] {
      pool.pool().fence_loose_memory();  // A capture takes only finished memory, and allows no context fence.
      return std::make_unique<capture_log::open_capture>(pool.captures());
    });
  }

  void note_graph_of(std::uintptr_t handle) {
    const detail::stream_identity stream =
        detail::identify(detail::legacy_null_stream.resolve(stream_at(handle)));
    if (stream.capturing()) open_->add_graph(capture_log::watch(stream));
  }

 private:
  std::unique_ptr<capture_log::open_capture> open_;
};

inline void bind_cupy(nb::module_& module) {
  nb::class_<cupy_capture>(module, "Capture")
      .def(nb::init<int>())
      .def("note_graph_of", &cupy_capture::note_graph_of);

  using pinned_memory = cupy_allocator::pinned_memory;
  const auto address = [](const pinned_memory& self) { return address_of(self.pointer); };
  nb::class_<pinned_memory>(module, "PinnedMemory", nb::is_weak_referenceable())
      .def_prop_ro("ptr", address)
      .def("__int__", address)
      .def_ro("size", &pinned_memory::size);

  module.def("cupy_allocators", [](const nb::object& source) {
    without_gil([] { pools().expect_copies_between_devices(); });
    static auto* const only = new cupy_allocator{source};
    return std::pair{nb::cpp_function([](std::size_t size) { return only->allocate_device(size); }),
                     nb::cpp_function([](std::size_t size) { return only->allocate_pinned(size); })};
  });
}

}  // namespace cupool::python
