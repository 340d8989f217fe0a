// PyTorch's caching allocator with its default settings, through its C++ interface.
#if __has_include(<c10/cuda/CUDACachingAllocator.h>)
#include <c10/cuda/CUDACachingAllocator.h>

#include "../contender.hpp"

namespace c10::cuda::_internal {
void setHasPrimaryContext(
    bool (*)(DeviceIndex));  // Otherwise set by libtorch_cuda, which is not needed here.
}

namespace {

using namespace cupool::bench;
namespace caching = c10::cuda::CUDACachingAllocator;

struct torch_calls : basic_calls {
  torch_calls() {
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::init(1);
    caching::resetPeakStats(0);
  }
  ~torch_calls() { caching::emptyCache(); }

  static void* allocate(cudaStream_t stream, std::size_t bytes) {
    return caching::raw_alloc_with_stream(bytes, stream);
  }

  void deallocate(cudaStream_t stream, void* block, std::size_t) const {
    if (!crossing) return caching::raw_delete(block);
    // recordStream takes only an owning pointer, which then frees the block.
    const c10::DataPtr owner{block, block, caching::get()->raw_deleter(),
                             c10::Device{c10::DeviceType::CUDA, 0}};
    caching::recordStream(owner, c10::cuda::getStreamFromExternal(stream, 0));
  }

  static std::size_t peak_reserved_bytes() { return caching::getDeviceStats(0).reserved_bytes[0].peak; }
};

}  // namespace

void add_peers(std::vector<contender>& all) { all.push_back(make_contender<torch_calls>("PyTorch")); }
#endif
