// Thrust: a vector's storage and an algorithm's scratch space both come from the default device pool.

#include <thrust/sequence.h>
#include <thrust/sort.h>

#include <cstdio>

#include <cupool/thrust.hpp>

#include "common.hpp"

int main() {
  return example::run([] {
    const example::stream stream;
    cupool::device_vector<int> keys(1000, cupool::thrust_allocator<int>{stream.get()});

    thrust::sequence(cupool::exec_policy_nosync(stream.get()), keys.begin(), keys.end(), 1000, -1);
    thrust::sort(cupool::exec_policy(stream.get()), keys.begin(), keys.end());

    const int first = keys.front();
    const int last = keys.back();
    std::printf("sorted from %d to %d\n", first, last);
    return first == 1 && last == 1000;
  });
}
