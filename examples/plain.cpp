// Pooled memory for the calls that refuse the driver's pools.

#include <cstdio>

#include <cupool/cupool.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    cupool::memory_pool_properties properties;
    properties.backing = cupool::backing::plain;
    const cupool::device_memory_pool device{properties};
    const cupool::pinned_memory_pool pinned{properties};
    const example::stream stream;

    cupool::unique_buffer<char> message{stream.get(), device, 4 << 20}, mailbox{stream.get(), pinned, 4096};
    cudaIpcMemHandle_t handle{};
    example::check(cudaIpcGetMemHandle(&handle, message.data()));
    void* on_device = nullptr;
    example::check(cudaHostGetDevicePointer(&on_device, mailbox.data(), 0));
    const bool same_address = on_device == mailbox.data();

    // Such memory goes back only at a trim, which waits for the device.
    message.reset();
    mailbox.reset();
    device.trim_to(0);
    pinned.trim_to(0);
    std::puts("both calls accepted the memory");
    return same_address;
  });
}
