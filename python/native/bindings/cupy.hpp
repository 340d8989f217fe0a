// CuPy's allocator of device memory. Its C hooks carry no stream, so this is a Python callable, which uses
// only CuPy's public names.
#pragma once

#include <bitset>

#include "../buffers/work_order.hpp"
#include "framework_pools.hpp"

namespace cupool::python {

class cupy_allocator {
 public:
  /// `source` is the module `_cupy_memory`.
  explicit cupy_allocator(const nb::object& source)
      : source_{source},
        current_stream_{source.attr("current_stream")},
        memory_type_{source.attr("UnownedMemory")},
        pointer_type_{source.attr("MemoryPointer")} {}

  nb::object operator()(std::size_t bytes) {
    const int device = current_device();
    const nb::int_ device_object{device};
    nb::object stream = current_stream_(device_object);
    const placed_stream on{stream_at(nb::cast<std::uintptr_t>(nb::getattr(stream, ptr_name_))), device};
    auto made = std::make_unique<array_memory>(std::move(stream), on, bytes);
    if (bytes != 0) allocate(*made);
    const nb::capsule owner{made.get(),
                            [](void* ended) noexcept { delete static_cast<array_memory*>(ended); }};
    const void* const pointer = made.release()->pointer;
    return pointer_type_(memory_type_(address_of(pointer), bytes, owner, device_object), 0);
  }

 private:
  /// Is freed on the stream that allocated it, as in CuPy's own pool.
  struct array_memory {
    array_memory(nb::object kept, placed_stream stream, std::size_t bytes)
        : stream_object{std::move(kept)}, on{stream}, size{bytes} {}
    array_memory(const array_memory&) = delete;
    array_memory& operator=(const array_memory&) = delete;
    ~array_memory() {
      if (pointer != nullptr && !is_finalizing()) pool->deallocate(on.handle(), pointer, size, without_gil);
    }

    nb::object stream_object;  ///< The cycle collector cannot see this, and so cannot end the stream first.
    placed_stream on;
    std::size_t size;
    framework_pool* pool = nullptr;
    void* pointer = nullptr;
  };

  static int current_device() {
    if (!detail::driver_started() || !detail::driver_usable()) without_gil(detail::load_driver);
    return detail::current_device();
  }

  void allocate(array_memory& wanted) {
    const int device = wanted.on.device();
    const auto attempt = [&] {
      wanted.pool = &shared_pool(memory_kind::device, device);
      if (!used_.test(device)) note_first_use(*wanted.pool);
      wanted.pointer = wanted.pool->allocate(wanted.on.handle(), wanted.size, without_gil);
    };
    try {
      return attempt();
    } catch (const out_of_memory&) {
      nb::module_::import_("gc").attr("collect")();  // As CuPy's own pool does, for arrays in cycles.
    }
    try {
      attempt();
    } catch (const out_of_memory& failure) {
      PyErr_SetObject(source_.attr("OutOfMemoryError").ptr(), text_of(failure).ptr());
      throw nb::python_error{};
    }
  }

  void note_first_use(const framework_pool& pool) {
    used_.set(pool.device());
    pools().for_each(memory_kind::device, [&](const framework_pool& other) {
      const bool plain = pool.pool().backing() == backing::plain && other.pool().backing() == backing::plain;
      if (&other != &pool && used_.test(other.device()) && !plain &&
          !detail::can_access_peer(pool.device(), other.device()))
        source_.attr("warn_of_copies")(other.device(), pool.device());
    });
  }

  nb::object source_, current_stream_, memory_type_, pointer_type_;
  nb::object ptr_name_ = nb::steal(PyUnicode_InternFromString("ptr"));
  std::bitset<most_devices> used_;
};

inline void bind_cupy(nb::module_& module) {
  module.def("cupy_allocator", [](const nb::object& source) {
    without_gil([] { pools().expect_copies_between_devices(); });
    return nb::cpp_function([allocator = std::make_shared<cupy_allocator>(source)](std::size_t size) {
      return (*allocator)(size);
    });
  });
}

}  // namespace cupool::python
