// Adds the driver's sharing calls, with their quirks, to the simulated machine. An import has the exporter's
// address, so the machine's race check sees both sides of a channel whose ends are in one process.
#pragma once

#include <list>
#include <map>
#include <mutex>
#include <set>
#include <simulator/machine.hpp>
#include <src/driver/native_pool.hpp>
#include <src/ipc/board.hpp>
#include <thread>

namespace cupool::simulator {

class sharing_machine : public machine {
 public:
  explicit sharing_machine(const machine_description& description = {}) : machine{description} {
    self_ = this;
    real_ = cupool::detail::driver();
    watch_pools(cupool::detail::the_driver().api);
    // A pool counts its patience with importers in pauses, and their threads run in real time.
    cupool::detail::the_driver().api.pause = [] {
      self_->real_.pause(), std::this_thread::sleep_for(std::chrono::microseconds{50});
    };
    ipc::detail::the_sharing().api = {};
    define_memory_calls(ipc::detail::the_sharing().api);
    define_board_calls(ipc::detail::the_sharing().api);
    ipc::detail::the_sharing().ready = true;
  }

  /// Lets a little time pass, and performs the queued writes to boards whose turn has come.
  void settle() {
    advance(1000);
    const std::lock_guard lock{mutex_};
    const cupool::detail::relaxed_capture relaxed;
    for (auto write = writes_.begin(); write != writes_.end();) {
      const CUresult result = real_.event_query(write->done);
      if (result == CUDA_SUCCESS) __atomic_store_n(write->word, write->value, __ATOMIC_RELEASE);
      if (result != CUDA_ERROR_NOT_READY) real_.event_destroy(write->done);
      write = result == CUDA_ERROR_NOT_READY ? std::next(write) : writes_.erase(write);
    }
  }

  void hold_up(CUstream stream) { keep_busy(stream, std::uint64_t{1} << 40); }
  void finish(CUstream stream) { synchronize(stream), settle(); }

  /// Whether a stream waits for a word that no stream of this process will write.
  bool stream_is_stuck() {
    const std::lock_guard lock{mutex_};
    return std::any_of(waits_.begin(), waits_.end(), [](const word_operation& wait) {
      return __atomic_load_n(wait.word, __ATOMIC_ACQUIRE) != wait.value;
    });
  }

  std::size_t mapped_segments() {
    const std::lock_guard lock{mutex_};
    return mapped_.size();
  }

  std::size_t registered_boards() {
    const std::lock_guard lock{mutex_};
    return boards_.size();
  }

  /// Also those of the sharing calls.
  std::vector<std::string> take_all_violations() {
    std::vector<std::string> all = take_violations();
    const std::lock_guard lock{mutex_};
    all.insert(all.end(), misuse_.begin(), misuse_.end());
    misuse_.clear();
    return all;
  }

  bool import_is_accessible_from(int device) { return cupool::detail::has_access(last_import_, device); }

  std::atomic<int> exports{0}, imports{0}, frees{0}, failing_imports{0};
  /// The last byte of each device's UUID, as CUDA_VISIBLE_DEVICES would arrange them.
  std::vector<char> visible{1, 2};

 private:
  struct allocation {
    CUdeviceptr base;
    std::size_t size;
    CUmemoryPool pool;
    int gpu;  ///< An entry of `visible`, or -1.
  };

  struct word_operation {
    std::uint32_t* word;
    std::uint32_t value;
    CUevent done;
  };

  static constexpr CUresult ok = CUDA_SUCCESS, invalid = CUDA_ERROR_INVALID_VALUE;
  using locked = std::lock_guard<std::mutex>;

  static int ordinal_of(int gpu) {
    return static_cast<int>(std::find(self_->visible.begin(), self_->visible.end(), gpu) -
                            self_->visible.begin());
  }

  static void watch_pools(cupool::detail::driver_api& api) {
    api.pool_create.function = [](CUmemoryPool* pool, const CUmemPoolProps* wanted) {
      const locked lock{self_->mutex_};
      const CUresult result = self_->real_.pool_create(pool, wanted);
      const bool on_device = wanted->location.type == CU_MEM_LOCATION_TYPE_DEVICE;
      if (result == ok) self_->gpu_of_[*pool] = on_device ? self_->visible.at(wanted->location.id) : -1;
      if (result == ok) self_->exported_.erase(*pool);
      return result;
    };
    api.pool_destroy.function = [](CUmemoryPool pool) {
      const locked lock{self_->mutex_};
      for (const auto& [base, item] : self_->mapped_) {
        if (item.pool == pool)
          self_->misuse_.emplace_back("an imported pool was destroyed before its blocks");
      }
      self_->duplicates_.erase(pool);
      return self_->real_.pool_destroy(pool);
    };
    api.pool_allocate.function = [](CUdeviceptr* base, std::size_t size, CUmemoryPool pool, CUstream stream) {
      const locked lock{self_->mutex_};
      const CUresult result = self_->real_.pool_allocate(base, size, pool, stream);
      if (result == ok) self_->allocations_[*base] = {*base, size, pool, self_->gpu_of_.at(pool)};
      return result;
    };
    api.pool_free.function = [](CUdeviceptr base, CUstream stream) {
      const locked lock{self_->mutex_};
      if (self_->mapped_.count(base) != 0) self_->misuse_.emplace_back("the exporter freed a mapped segment");
      self_->allocations_.erase(base);
      return self_->real_.pool_free(base, stream);
    };
  }

  static void define_memory_calls(ipc::detail::sharing_api& api) {
    api.device_uuid.function = [](CUuuid* id, CUdevice device) {
      const locked lock{self_->mutex_};
      *id = {};
      id->bytes[15] = self_->visible.at(device);
      return ok;
    };
    api.export_pool.function = [](void* out, CUmemoryPool pool, CUmemAllocationHandleType type,
                                  unsigned long long) {
      const locked lock{self_->mutex_};
      self_->exported_.insert(pool);
      if (type == CU_MEM_HANDLE_TYPE_FABRIC)
        return std::memcpy(out, &self_->gpu_of_.at(pool), sizeof(int)), ok;
      const int fd = *static_cast<int*>(out) = ::memfd_create("pool", 0);
      return ::write(fd, &self_->gpu_of_.at(pool), sizeof(int)) == sizeof(int) ? ok : invalid;
    };
    api.import_pool.function = [](CUmemoryPool* pool, void* fd, CUmemAllocationHandleType type,
                                  unsigned long long) {
      const locked lock{self_->mutex_};
      int gpu = 0;
      if (type == CU_MEM_HANDLE_TYPE_FABRIC) {
        std::memcpy(&gpu, fd, sizeof gpu);
      } else if (::pread(static_cast<int>(reinterpret_cast<std::intptr_t>(fd)), &gpu, sizeof gpu, 0) !=
                 sizeof gpu) {
        return CUDA_ERROR_UNKNOWN;
      }
      CUmemPoolProps like{};
      like.allocType = CU_MEM_ALLOCATION_TYPE_PINNED;
      like.location.type = gpu < 0 ? CU_MEM_LOCATION_TYPE_HOST_NUMA : CU_MEM_LOCATION_TYPE_DEVICE;
      like.location.id = gpu < 0 ? 0 : ordinal_of(gpu);
      const CUresult result = self_->real_.pool_create(pool, &like);
      self_->last_import_ = *pool;
      if (type == CU_MEM_HANDLE_TYPE_FABRIC) return result;
      self_->duplicates_[*pool].reset(::dup(static_cast<int>(reinterpret_cast<std::intptr_t>(fd))));
      return result;
    };
    api.export_pointer.function = [](CUmemPoolPtrExportData* data, CUdeviceptr base) {
      const locked lock{self_->mutex_};
      const auto found = self_->allocations_.find(base);
      if (found == self_->allocations_.end() || self_->exported_.count(found->second.pool) == 0)
        return invalid;
      std::memcpy(data, &found->second, sizeof found->second);
      ++self_->exports;
      return ok;
    };
    api.import_pointer.function = [](CUdeviceptr* base, CUmemoryPool pool, CUmemPoolPtrExportData* data) {
      const locked lock{self_->mutex_};
      if (self_->failing_imports > 0) return --self_->failing_imports, CUDA_ERROR_OUT_OF_MEMORY;
      auto item = ipc::detail::read_record<allocation>(ipc::detail::bytes_of(*data));
      item.pool = pool;
      if (item.size == 0 || (!self_->mapped_.emplace(item.base, item).second && item.gpu < 0)) return invalid;
      *base = item.base;
      ++self_->imports;
      return ok;
    };
    api.free.function = [](CUdeviceptr base) {
      const locked lock{self_->mutex_};
      if (self_->mapped_.erase(base) == 0) self_->misuse_.emplace_back("an import was freed twice");
      ++self_->frees;
      return ok;
    };
    api.pointer_attribute.function = [](void* out, CUpointer_attribute which, CUdeviceptr base) {
      const locked lock{self_->mutex_};
      const allocation& item = self_->mapped_.at(base);
      if (which == CU_POINTER_ATTRIBUTE_RANGE_SIZE) *static_cast<std::size_t*>(out) = item.size;
      if (which == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) *static_cast<int*>(out) = ordinal_of(item.gpu);
      if (which == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) {
        *static_cast<unsigned*>(out) = item.gpu < 0 ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
      }
      return ok;
    };
  }

  /// The two sides map a board at different addresses.
  static bool same_word(const std::uint32_t* a, const std::uint32_t* b) {
    const auto offset = [](const std::uint32_t* word) {
      return word - *std::prev(self_->boards_.upper_bound(word));
    };
    return offset(a) == offset(b);
  }

  static void define_board_calls(ipc::detail::sharing_api& api) {
    cupool::detail::driver().bind(api.context_from_green);
    api.host_register.function = [](void* base, std::size_t, unsigned) {
      const locked lock{self_->mutex_};
      self_->boards_.insert(static_cast<std::uint32_t*>(base));
      return ok;
    };
    api.host_unregister.function = [](void* base) {
      const locked lock{self_->mutex_};
      self_->boards_.erase(static_cast<std::uint32_t*>(base));
      return ok;
    };
    api.device_pointer.function = [](CUdeviceptr* out, void* word, unsigned) {
      return *out = reinterpret_cast<CUdeviceptr>(word), ok;
    };
    api.write_value.function = [](CUstream stream, CUdeviceptr word, cuuint32_t value, unsigned) {
      const locked lock{self_->mutex_};
      CUevent done = nullptr;
      // The write outlives a green context, so its event must too.
      if (const cupool::detail::context_guard guard{cupool::detail::regular_context_of(stream).handle};
          const CUresult result = self_->real_.event_create(&done, 0)) {
        return result;
      }
      self_->writes_.push_back({reinterpret_cast<std::uint32_t*>(word), value, done});
      return self_->real_.event_record(done, stream);
    };
    api.wait_value.function = [](CUstream stream, CUdeviceptr address, cuuint32_t value, unsigned) {
      const locked lock{self_->mutex_};
      auto* const word = reinterpret_cast<std::uint32_t*>(address);
      bool known = false;
      for (const word_operation& write : self_->writes_) {
        if (write.value != value || !same_word(write.word, word)) continue;
        self_->real_.stream_wait_event(stream, write.done, 0);
        known = true;
      }
      if (!known) self_->waits_.push_back({word, value, nullptr});
      return ok;
    };
  }

  static inline sharing_machine* self_ = nullptr;

  cupool::detail::driver_api real_;
  std::mutex mutex_;
  std::map<CUmemoryPool, int> gpu_of_;
  std::set<CUmemoryPool> exported_;
  std::map<CUmemoryPool, ipc::detail::unique_fd> duplicates_;
  std::map<CUdeviceptr, allocation> allocations_, mapped_;
  std::set<const std::uint32_t*> boards_;
  std::list<word_operation> writes_, waits_;
  CUmemoryPool last_import_ = nullptr;
  std::vector<std::string> misuse_;
};

}  // namespace cupool::simulator
