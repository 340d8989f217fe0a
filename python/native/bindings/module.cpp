// The extension module `cupool._native`, which is private to the Python package. `_native.pyi` lists its
// names.
#include "blocks.hpp"
#include "checks.hpp"
#include "cupy.hpp"
#include "regions.hpp"
#include "sharing.hpp"
#include "torch.hpp"

NB_MODULE(_native, module) {
  using namespace cupool::python;
  nb::set_leak_warnings(false);  // The frameworks keep their allocators, and their memory, beyond exit.
  raise_as_python_errors();
  bind_pools(module);
  bind_framework_pools(module);
  bind_blocks(module);
  bind_offers(module);
  bind_channels(module);
  bind_regions(module);
  bind_checks(module);
  bind_cupy(module);
  bind_torch(module);
}
