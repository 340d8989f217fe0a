#include <cupool/ipc.hpp>

#include "try_allocation.hpp"

int main() {
  const auto [one, other] = cupool::ipc::channel_pair();
  return one.fd() >= 0 && other.outstanding() == 0 ? try_allocation() : 1;
}
