// The simulated machine and channel of the sharing tests.
#pragma once

#include <simulator/sharing_machine.hpp>

#include "common.hpp"

namespace cupool::test {

class simulated_sharing : public simulator::sharing_machine {
 public:
  using sharing_machine::sharing_machine;

  /// Every test ends by showing that nothing leaked, raced or was misused.
  ~simulated_sharing() {
    CHECK(eventually([&] { return settle(), ipc::detail::background::running() == 0; }));
    ipc::detail::board::dispose_of_retired(0);
    end_pools();
    CHECK(mapped_segments() == 0);
    CHECK(registered_boards() == 0);
    for (const std::string& misuse : take_all_violations()) FAIL_CHECK(misuse);
    CHECK(count().pools == 0);
    CHECK(count().allocations == 0);
    CHECK(count().ranges + count().pages + count().mappings == 0);
    CHECK(count_descriptors().open == descriptors_);
  }

 private:
  const int descriptors_ = count_descriptors().open;
};

/// A channel inside this process, with a stream at each end and a pool.
struct simulated_channel : simulated_sharing {
  explicit simulated_channel(const simulator::machine_description& description = {})
      : simulated_sharing{description} {
    std::tie(sender, receiver) = ipc::channel_pair();
  }

  /// Allocates, fills with `value`, sends, and frees at once.
  template <class Resource>
  void* send_from(const Resource& from, std::size_t bytes, std::uint32_t value = 1) {
    void* p = from.allocate(out, bytes);
    write(out, p, bytes, value);
    sender.send(from, p, bytes, out, {}, 0ms);
    from.deallocate(out, p, bytes);
    return p;
  }
  void* send(std::size_t bytes = KiB, std::uint32_t value = 1) { return send_from(resource, bytes, value); }

  ipc::buffer receive() { return receiver.receive(in, 0ms); }

  bool all_come_back() {
    return eventually([&] { return settle(), sender.outstanding() == 0; });
  }

  CUstream out = create_stream();
  CUstream in = create_stream();
  device_memory_resource resource{device_memory_pool{0, shareable()}};
  ipc::channel sender, receiver;
};

}  // namespace cupool::test
