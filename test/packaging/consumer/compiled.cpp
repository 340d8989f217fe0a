// The one header brings in sharing, the runtime's functions and CUB's helper too.
#include "try_allocation.hpp"

int main() {
  const auto [one, other] = cupool::ipc::channel_pair();
  if (one.fd() < 0 || other.outstanding() != 0) return 1;
  if (cupool::malloc(static_cast<void**>(nullptr), 1) != cudaErrorInvalidValue) return 1;
  using cupool::with_temp_storage;  // NOLINT(misc-unused-using-decls)
  return try_allocation();
}
