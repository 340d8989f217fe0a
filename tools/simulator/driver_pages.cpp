// The simulated driver's entry points for virtual memory. As on the GPU, none waits for work or breaks a
// capture.
#include <sys/mman.h>

#include <simulator/entry_point.hpp>
#include <src/driver/page_sharing.hpp>
#include <utility>

namespace cupool::simulator {
namespace {

bool is_granular(std::size_t value) { return value != 0 && value % virtual_memory::granularity == 0; }

CUresult reserve(world& w, CUdeviceptr* base, std::size_t bytes, std::size_t /*alignment*/,
                 CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  if (!is_granular(bytes)) return w.violate("a range was reserved that is no multiple of the granularity");
  std::size_t left = w.description.address_space;
  for (const auto& [begin, end] : w.pages.ranges) left -= end - begin;
  if (bytes > std::min(left, w.description.largest_range)) return CUDA_ERROR_OUT_OF_MEMORY;
  *base = w.pages.next_range;
  w.pages.ranges[*base] = w.pages.next_range += bytes;
  return ok;
}

CUresult free_range(world& w, CUdeviceptr base, std::size_t bytes) {
  const auto found = w.pages.ranges.find(base);
  if (found == w.pages.ranges.end() || found->second != base + bytes)
    return w.violate("a range was freed that had not been reserved");
  w.pages.for_each({base, base + bytes},
                   [&](range, const mapping&) { w.violate("a mapped range was freed"); });
  w.pages.ranges.erase(found);
  return ok;
}

CUresult create(world& w, CUmemGenericAllocationHandle* handle, std::size_t bytes,
                const CUmemAllocationProp* wanted, unsigned long long /*flags*/) {
  const bool is_on_host = wanted->location.type == CU_MEM_LOCATION_TYPE_HOST_NUMA;
  const int device = is_on_host ? 0 : wanted->location.id;
  const gpu_description& gpu = w.gpus.at(device).description;
  if (!gpu.virtual_memory || (is_on_host && !gpu.host_pages)) return CUDA_ERROR_NOT_SUPPORTED;
  if (!is_granular(bytes)) return w.violate("a page was created that is no multiple of the granularity");
  if (is_on_host ? bytes > w.host_room() : !w.find_room(device, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  const std::uintptr_t begin = std::exchange(w.pages.next_physical, w.pages.next_physical + bytes);
  *handle = ++w.serial;
  w.pages.handles[*handle] = std::make_shared<page>(device, range{begin, begin + bytes},
                                                    is_on_host ? w.pages.host_bytes : w.pages.bytes[device]);
  w.pages.handles[*handle]->is_on_host = is_on_host;
  w.pages.handles[*handle]->decompresses =
      (wanted->allocFlags.usage & CU_MEM_CREATE_USAGE_HW_DECOMPRESS) != 0;
  w.pages.handles[*handle]->shareable = wanted->requestedHandleTypes != 0;
  return ok;
}

/// What the file behind a descriptor holds.
struct page_file {
  std::int64_t process, device;
  std::size_t index, bytes;
};

CUresult export_page(world& w, void* descriptor, CUmemGenericAllocationHandle handle,
                     CUmemAllocationHandleType /*type*/, unsigned long long /*flags*/) {
  const std::shared_ptr<page>& wanted = w.pages.handles.at(handle);
  if (!wanted->shareable) return CUDA_ERROR_INVALID_VALUE;
  detail::unique_fd file{memfd_create("page", 0)};
  const page_file content{getpid(), wanted->device, w.pages.exported.size(), wanted->physical.size()};
  if (write(file.get(), &content, sizeof content) != sizeof content) return CUDA_ERROR_OPERATING_SYSTEM;
  w.pages.exported.push_back(wanted);
  return answer(static_cast<int*>(descriptor), file.release());
}

CUresult import_page(world& w, CUmemGenericAllocationHandle* handle, void* descriptor,
                     CUmemAllocationHandleType /*type*/) {
  page_file content{};
  if (pread(static_cast<int>(reinterpret_cast<std::intptr_t>(descriptor)), &content, sizeof content, 0) !=
      sizeof content)
    return CUDA_ERROR_INVALID_VALUE;
  // Another process has a machine of its own, so its page is only a stand-in that takes no room.
  const std::uintptr_t begin = std::exchange(w.pages.next_physical, w.pages.next_physical + content.bytes);
  std::shared_ptr<page> found =
      content.process == getpid()
          ? w.pages.exported.at(content.index).lock()
          : std::make_shared<page>(static_cast<int>(content.device), range{begin, begin + content.bytes},
                                   w.pages.bytes[-1]);
  if (!found) return CUDA_ERROR_INVALID_VALUE;
  w.pages.handles[*handle = ++w.serial] = std::move(found);
  return ok;
}

CUresult map(world& w, CUdeviceptr base, std::size_t bytes, std::size_t offset,
             CUmemGenericAllocationHandle handle, unsigned long long /*flags*/) {
  const auto found = w.pages.handles.find(handle);
  if (found == w.pages.handles.end()) return w.violate("a dead page handle was used");
  if (offset != 0 || bytes != found->second->physical.size()) return w.violate("part of a page was mapped");
  bool is_hole = is_granular(base) && w.pages.is_in_one_range({base, base + bytes});
  w.pages.for_each({base, base + bytes}, [&](range, const mapping&) { is_hole = false; });
  if (!is_hole) return w.violate("a page was mapped outside the holes of the reserved ranges");
  w.pages.mappings.emplace(base, mapping{found->second});
  return ok;
}

CUresult unmap(world& w, CUdeviceptr base, std::size_t bytes) {
  const range where{base, base + bytes};
  if (!w.pages.is_whole_mappings(where)) return w.violate("something else than whole mappings was unmapped");
  w.pages.for_each(where, [&](range, const mapping& item) {
    const std::vector<work>& uses = item.uses.latest;
    if (!std::all_of(uses.begin(), uses.end(), [](const work& use) { return use.observed(); }))
      w.violate("an address was unmapped while work could still use it");
  });
  w.pages.mappings.erase(w.pages.mappings.find(base), w.pages.mappings.lower_bound(where.end));
  return ok;
}

CUresult set_access(world& w, CUdeviceptr base, std::size_t bytes, const CUmemAccessDesc* wanted,
                    std::size_t /*count*/) {
  const range where{base, base + bytes};
  if (!is_device(w, wanted->location.id)) return CUDA_ERROR_INVALID_DEVICE;
  if (!w.pages.is_whole_mappings(where))
    return w.violate("access was set on something else than whole mappings");
  w.pages.for_each(where, [&](range, mapping& item) {
    item.access.set(wanted->location.id, wanted->flags);
    item.has_writer = item.has_writer || wanted->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
  });
  return ok;
}

}  // namespace

void define_pages(const detail::driver_api& api) {
  define(api.memory_info, fails::with_the_gpu, [](world& w, std::size_t* free, std::size_t* total) {
    if (const CUresult status = w.context_status()) return status;
    *total = w.current()->description.memory;
    return answer(free, w.free_memory(w.current()->index));
  });
  define(api.page_granularity, fails::when_told,
         [](world&, std::size_t* out, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) {
           return answer(out, virtual_memory::granularity);
         });
  define(api.address_reserve, fails::when_told, calling<reserve>);
  define(api.address_free, fails::never, calling<free_range>);
  define(api.page_create, fails::with_the_gpu, calling<create>);
  define(api.page_release, fails::never, [](world& w, CUmemGenericAllocationHandle handle) {
    return w.pages.handles.erase(handle) != 0 ? ok : w.violate("a dead page handle was released");
  });
  define(api.page_map, fails::with_the_gpu, calling<map>);
  define(api.page_unmap, fails::with_the_gpu, calling<unmap>);
  define(api.page_set_access, fails::with_the_gpu, calling<set_access>);
  define(detail::export_page_call, fails::with_the_gpu, calling<export_page>);
  define(detail::import_page_call, fails::with_the_gpu, calling<import_page>);
}

}  // namespace cupool::simulator
