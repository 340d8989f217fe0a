// A program that exports nothing hands its resource to libraries that it loads.

#include <core/steps.hpp>

#include "load.hpp"

using namespace cupool;
using namespace cupool::test;

TEST_CASE("a resource works in whatever like library it reaches") {
  checked_rig gpu;
  const std::string name = GENERATE("hidden_library", "sealed_library", "client_library", "open_library");
  INFO(name);
  const library& plugin = load(name);
  const device_memory_resource resource{device_memory_pool{}};
  CUstream stream = gpu.stream();
  CUstream other = gpu.stream();

  void* const first = resource.allocate(stream, size);
  plugin.deallocate_through(&resource, stream, first);
  CHECK(resource.pool().statistics().live_bytes == 0);
  const recorded_invalid_frees invalid;
  plugin.deallocate_through(&resource, stream, first);
  CHECK(recorded_invalid_frees::pointers == std::vector{first});

  for (int i = 0; i < 100; ++i)
    plugin.deallocate_through(&resource, stream, plugin.allocate_through(&resource, stream, 256));
  void* const p = plugin.allocate_through(&resource, other, size);
  write_late(gpu, other, p);
  plugin.deallocate_through(&resource, other, p);
  check_new_owner(gpu, subject{detail::sliced_resource{resource}}, stream);
  plugin.deallocate_through(&resource, stream, plugin.allocate_through(&resource, stream, size));
  CHECK(plugin.bytes_held_by(&resource) == 0);

  CHECK(plugin.segments_of(&resource) == 0);
  CHECK(plugin.try_a_buffer(&resource, stream, size) == size);
}

TEST_CASE("a library of an unlike build refuses a resource, and leaves its pool intact") {
  checked_rig gpu;
  const library& plugin = load("old_abi_library");
  const device_memory_resource resource{device_memory_pool{}};
  CUstream stream = gpu.stream();
  void* const block = resource.allocate(stream, size);

  constexpr const char* cause = "another standard library ABI";
  CHECK_THROWS_SAYING(plugin.allocate_through(&resource, stream, size), std::invalid_argument, cause);
  CHECK_THROWS_SAYING(plugin.try_a_buffer(&resource, stream, size), std::invalid_argument, cause);
  CHECK_THROWS_SAYING(plugin.bytes_held_by(&resource), std::invalid_argument, cause);
  CHECK_THROWS_SAYING(plugin.segments_of(&resource), std::invalid_argument, cause);
  const pinned_memory_pool pinned;
  CHECK_THROWS_SAYING(plugin.make_default(&pinned), std::invalid_argument, cause);
  plugin.deallocate_through(&resource, stream, block);

  CHECK(resource.pool().statistics().live_bytes == size);
  resource.deallocate(stream, block, size);
}

TEST_CASE("a scope counts in whatever like library it reaches, and an unlike one refuses it") {
  checked_rig gpu;
  const library& plugin =
      load(GENERATE("hidden_library", "sealed_library", "client_library", "open_library"));
  const scoped_resource query{device_memory_pool{}, "query", 2 * size};
  const device_memory_resource* const resource = &query;
  CUstream stream = gpu.stream();
  for (int i = 0; i < 100; ++i) {
    void* const block = plugin.allocate_through(resource, stream, size);
    CHECK(query.live_bytes() == size);
    plugin.deallocate_through(resource, stream, block);
  }
  CHECK(plugin.try_a_buffer(resource, stream, 2 * size) == 2 * size);
  CHECK_THROWS_AS(plugin.try_a_buffer(resource, stream, 3 * size), out_of_memory);
  CHECK_THROWS_AS(load("old_abi_library").allocate_through(resource, stream, size), std::invalid_argument);
  CHECK_THROWS_AS(load("old_abi_library").try_a_buffer(resource, stream, size), std::invalid_argument);
  CHECK((query.live_bytes() == 0 && query.name() == "query"));
}

TEST_CASE("a plug-in shares the program's default pool") {
  checked_rig gpu;
  const library& plugin =
      load(GENERATE("hidden_library", "sealed_library", "client_library", "open_library"));
  void* const block = plugin.allocate(1024);
  CHECK(default_device_pool().statistics().live_bytes == 1024);
  device_memory_resource{}.deallocate_sync(block, 1024);
  CHECK(plugin.live_bytes() == 0);
}

TEST_CASE("a plug-in that a pool may call back into is never unloaded") {
  checked_rig gpu;
  const std::string name = GENERATE("hidden_library", "sealed_library", "client_library");
  const std::string file = "lib" + name + ".so";
  INFO(name);
  // Loaded with the plug-in, this would bind to its symbols, and the loader would keep it for that alone.
  REQUIRE(dlopen("libcupool_shared.so", RTLD_NOW) != nullptr);
  const library& plugin = load(name);
  plugin.deallocate(plugin.allocate(1024), 1024);
  void* const handle = dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD);
  dlclose(handle);
  dlclose(handle);  // For `load`.
  CHECK(dlopen(file.c_str(), RTLD_NOW | RTLD_NOLOAD) != nullptr);
}
