// Loading the system's driver.

#include <dlfcn.h>

#include <chrono>
#include <cstring>
#include <fstream>
#include <thread>

#include "../base/host_pages.hpp"
#include "../base/host_room.hpp"
#include "../base/surroundings.hpp"
#include "load.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline void open_system_driver() {
  if (the_driver().library == nullptr) the_driver().library = dlopen("libcuda.so.1", RTLD_NOW);
  if (the_driver().library == nullptr) {
    throw cuda_error{cudaErrorInsufficientDriver,
                     std::string{"cupool: cannot load the CUDA driver; is one installed? "} + dlerror()};
  }
  driver_api& api = the_driver().api;
  api.resolve = [](const char* symbol) { return dlsym(the_driver().library, symbol); };
  api.pause = [] { std::this_thread::sleep_for(std::chrono::microseconds{50}); };
  api.clock = []() -> std::chrono::nanoseconds {
    return std::chrono::steady_clock::now().time_since_epoch();
  };
  api.online_nodes = [] {
    std::string nodes;
    return std::getline(std::ifstream{"/sys/devices/system/node/online"}, nodes) ? nodes : "0";
  };
  api.prefer_node = &prefer_node_in_kernel;
  api.populate = &touch_in_parallel;
  api.host_room = [] { return read_host_room(); };
  api.cores = [] { return std::max(std::thread::hardware_concurrency(), 1U); };
  api.copy_on_host = [](std::uintptr_t to, std::uintptr_t from, std::size_t bytes) {
    std::memcpy(reinterpret_cast<void*>(to), reinterpret_cast<const void*>(from), bytes);
  };
  api.bind();
}

void load_driver() {
  require_driver_usable();
  if (!the_driver().ready.load(std::memory_order_acquire)) {
    const mutex_lock lock{the_driver().loading};
    if (!the_driver().ready) {
      open_system_driver();
      driver().init.or_throw(0);
      the_driver().ready = true;
    }
  }
  watch_exit_and_fork();
}

}  // namespace detail
CUPOOL_END_NAMESPACE
