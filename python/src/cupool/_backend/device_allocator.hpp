// PyTorch's CUDA allocator, over the engine.
#pragma once

#include <c10/core/impl/GPUTrace.h>

#include <array>
#include <cstdlib>
#include <limits>

#include "history.hpp"
#include "segment_sources.hpp"

namespace cupool::python {

class device_allocator final : public theirs::CUDAAllocator {
 public:
  using index = c10::DeviceIndex;

  /// There is one in a process. `stock` opens other processes' `cudaMalloc` memory, and serves while caching
  /// is switched off.
  device_allocator(backend& shared, theirs::CUDAAllocator& stock) noexcept
      : shared_{shared}, memory_{shared.memory}, history_{shared.of_devices}, stock_{stock} {
    instance = this;
  }

  std::string name() override { return "cupool"; }
  bool initialized() override { return device_count_ != 0; }

  void init(int device_count) override {
    if (initialized()) return;
    for (auto& fraction : fractions_) fraction = theirs::CUDAAllocatorConfig::per_process_memory_fraction();
    notice_registration();
    device_count_ = device_count;
  }

  // Allocating and freeing.

  c10::DataPtr allocate(std::size_t bytes) override {
    if (!caches()) return started_stock().allocate(bytes);
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    request wanted{bytes, convert(stream)};
    wanted.caller = __builtin_return_address(0);
    return own(serve(std::move(wanted)), stream.device_index());
  }

  void* raw_alloc(std::size_t bytes) override {
    return raw_alloc_with_stream(bytes, c10::cuda::getCurrentCUDAStream());
  }

  void* raw_alloc_with_stream(std::size_t bytes, cudaStream_t stream) override {
    if (!caches()) return started_stock().raw_alloc_with_stream(bytes, stream);
    const torch_stream current = convert(c10::cuda::getCurrentCUDAStream());
    return serve({bytes, stream == current.handle ? current
                                                  : torch_stream{stream, current.device, stream == nullptr}});
  }

  void raw_delete(void* pointer) override {
    caches() || memory_.describe(pointer) ? drop(pointer) : stock_.raw_delete(pointer);
  }

  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override {
    return caches() ? &drop : stock_.raw_deleter();
  }

  void recordStream(const c10::DataPtr& data, c10::cuda::CUDAStream stream) override {
    if (data.get() != nullptr) memory_.record_stream(data.get(), convert(stream));
  }
  using CUDAAllocator::recordStream;

  void enable(bool value) override {
    stock_.enable(value);
    enabled_ = value;
  }
  [[nodiscard]] bool isEnabled() const override { return enabled_; }

  void emptyCache(c10::MempoolId_t pool) override {
    const call_site site = history_.site(history::detail::ALL);
    const history::cause of_releases{site};
    memory_.empty_cache(pool);
  }

  void cacheInfo(index device, std::size_t* largest) override {
    *largest = std::max(*largest, on(device).largest_request());
  }

  void* getBaseAllocation(void* pointer, std::size_t* size) override {
    const auto [base, bytes] = memory_.segment_around(pointer);
    if (size != nullptr) *size = bytes;
    return base;
  }

  double getMemoryFraction(index device) override { return fractions_[checked(device)]; }

  void setMemoryFraction(double fraction, index device) override {
    TORCH_CHECK(fraction >= 0 && fraction <= 1, "cupool: invalid fraction ", fraction,
                ": it must be from 0 to 1");
    fractions_[checked(device)] = fraction;
    apply_fraction(on(device), device);
  }

  void attachOutOfMemoryObserver(theirs::OutOfMemoryObserver observer) override {
    const std::lock_guard lock{shared_.mutex};
    observers_.push_back(std::move(observer));
  }

  // Copies and other processes.

  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    C10_CUDA_CHECK(cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToDevice));
  }

  void enablePeerAccess(index peer, index device) override {
    memory_.let_peer_in(checked(device), checked(peer));
  }

  /// Without peer access, only the second call can copy pages between two GPUs.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, std::size_t bytes,
                          cudaStream_t stream, bool has_peer_access) override {
    if (has_peer_access || to_device == from_device)
      return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDeviceToDevice, stream);
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, bytes, stream);
  }

  theirs::ShareableHandle shareIpcHandle(void* pointer) override {
    const shared_block block = memory_.share(pointer);
    return {block.offset, {block.handle.begin(), block.handle.end()}};
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override {
    if (auto pages = memory_.open_shared({handle.begin(), handle.end()}, c10::cuda::current_device()))
      return pages;
    return started_stock().getIpcDevPtr(std::move(handle));
  }

  // Private pools.

  void createOrIncrefPool(index device, c10::MempoolId_t pool,
                          std::shared_ptr<CUDAAllocator> source) override {
    on(device).pools().retain(
        pool, source != nullptr ? std::make_shared<users_source>(std::move(source)) : nullptr);
  }
  void releasePool(index device, c10::MempoolId_t pool) override {
    if (device_memory* const found = if_used(device)) found->pools().release(pool);
  }
  int getPoolUseCount(index device, c10::MempoolId_t pool) override {
    return on(device).pools().references_to(pool);
  }
  void setUseOnOOM(index device, c10::MempoolId_t pool, bool offered) override {
    if (device_memory* const found = if_used(device)) found->pools().offer_in_shortages(pool, offered);
  }
  void setNoSplit(index device, c10::MempoolId_t pool) override {
    on(device).pools().keep_segments_whole(pool);
  }

  void beginAllocateToPool(index device, c10::MempoolId_t pool,
                           std::function<bool(cudaStream_t)> accepts) override {
    on(device).pools().follow_captures(theirs::CUDAAllocatorConfig::graph_capture_record_stream_reuse());
    on(device).pools().begin_route(pool, std::move(accepts));
  }
  void endAllocateToPool(index device, c10::MempoolId_t pool) override {
    if (device_memory* const found = if_used(device)) found->pools().end_route(pool);
  }

  bool checkPoolLiveAllocations(index device, c10::MempoolId_t pool,
                                const std::unordered_set<void*>& expected) override {
    const std::vector<void*> live = on(device).pools().live_blocks_of(pool);
    return std::unordered_set<void*>{live.begin(), live.end()} == expected;
  }

  std::shared_ptr<theirs::AllocatorState> getCheckpointState(index device, c10::MempoolId_t pool) override {
    auto state = std::make_shared<saved_state>();
    state->saved = on(device).pools().save(pool);
    return state;
  }

  theirs::CheckpointDelta setCheckpointPoolState(index device,
                                                 std::shared_ptr<theirs::AllocatorState> state) override {
    const auto* const ours = dynamic_cast<const saved_state*>(state.get());
    TORCH_CHECK(ours != nullptr, "cupool: this is not a checkpoint of cupool's");
    restoration done = on(device).pools().restore(*ours->saved);
    theirs::CheckpointDelta delta{std::move(done.freed), {}};
    for (void* pointer : done.allocated) delta.dataptrs_allocd.push_back(own(pointer, device));
    return delta;
  }

  // Statistics, snapshots and history.

  theirs::DeviceStats getDeviceStats(index device) override {
    device_memory* const found = if_used(device);
    return convert(found != nullptr ? found->read_figures() : figures{});
  }
  void resetAccumulatedStats(index device) override {
    if (device_memory* const found = if_used(device)) found->reset_totals();
  }
  void resetPeakStats(index device) override {
    if (device_memory* const found = if_used(device)) found->reset_peaks();
  }

  theirs::SnapshotInfo snapshot(c10::MempoolId_t only, bool with_history) override {
    notice_registration();
    theirs::SnapshotInfo result{};
    if (with_history) {
      result.device_traces.resize(device_count_);
      result.external_annotations = history_.annotations();
    }
    for (int device = 0; device < device_count_; ++device) {
      device_memory* const found = memory_.find_device(device);
      if (found == nullptr) continue;
      for (const segment_report& segment :
           history_.snapshot(*found, only, with_history ? &result.device_traces[device] : nullptr))
        result.segments.push_back(convert(segment, device));
    }
    result.config_metadata.expandable_segments = settings::use_expandable_segments();
    result.config_metadata.max_split_size = std::numeric_limits<std::size_t>::max();
    result.config_metadata.pinned_num_register_threads =
        theirs::CUDAAllocatorConfig::pinned_num_register_threads();
    result.config_metadata.last_allocator_settings = settings::last_allocator_settings();
    result.config_metadata.roundup_power2_divisions.resize(settings::roundup_power2_divisions().size());
    return result;
  }

  std::vector<theirs::StreamSegmentSize> getExpandableSegmentSizes(index device) override {
    std::vector<theirs::StreamSegmentSize> result;
    device_memory* const found = if_used(device);
    if (found == nullptr) return result;
    for (const segment_report& segment : found->snapshot(no_private_pool)) {
      if (!segment.label.fixed) result.emplace_back(segment.label.stream, segment.label.small, segment.size);
    }
    return result;
  }

  bool isHistoryEnabled() override { return history_.is_on(); }

  void recordHistory(bool on, theirs::CreateContextFn gather, std::size_t most_entries,
                     theirs::RecordContext when, bool clear,
                     const std::vector<std::string>& skipped) override {
    history_.configure(on, gather, most_entries, when, clear, skipped);
    shared_.update_listeners();
  }

  void attachAllocatorTraceTracker(theirs::AllocatorTraceTracker tracker) override {
    notice_registration();
    history_.add_tracker(std::move(tracker));
    shared_.update_listeners();
  }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& fields) override {
    if (!history_.is_on()) return;
    history::annotation made{c10::cuda::current_device(), c10::getApproximateTime()};
    for (const auto& [key, value] : fields) made.recordUserMetadata(key, value);
    history_.annotate(std::move(made));
  }

  void pushCompileContext(std::string& context) override {
    if (history_.is_on()) thread_notes::own()->compile_contexts.push_back(context);
  }
  void popCompileContext() override {
    std::vector<std::string>& contexts = thread_notes::own()->compile_contexts;
    if (!contexts.empty()) contexts.pop_back();
  }
  void setUserMetadata(const std::string& metadata) override {
    thread_notes::own()->user_metadata = metadata;
  }
  std::string getUserMetadata() override { return thread_notes::own()->user_metadata; }

  // What later releases add.

#if CUPOOL_TORCH_FROM(12)
  std::shared_ptr<c10::GatheredContext> getContextForPointer(const void* pointer) override {
    const std::optional<live_block> found = memory_.describe(pointer);
    return found ? convert(found->site) : nullptr;
  }

  /// It would hear of the refusals of a setting that cupool does not have.
  void attachOomRejectionObserver(theirs::OomRejectionObserver /*observer*/) override {}
#endif

#if CUPOOL_TORCH_FROM(13)
  c10::DataPtr allocateWithAddress(std::size_t bytes, void* address) override {
    const c10::cuda::CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    return own(serve({bytes, convert(stream), {}, address}), stream.device_index());
  }
#endif

#if CUPOOL_TORCH_FROM(14)
  bool supportsUserMetadata() override { return true; }

  void annotateMemory(const void* pointer, const std::string& metadata) override {
    const std::optional<live_block> found = memory_.describe(pointer);
    TORCH_CHECK(found, "cupool: invalid device pointer ", pointer, ": it is not in a live block");
    history_.record(history::entry::ANNOTATE, found->device, reinterpret_cast<std::uintptr_t>(pointer),
                    found->requested, found->label, history_.site(history::detail::ALL), &metadata);
  }
#endif

 private:
  struct saved_state final : theirs::AllocatorState {
    std::shared_ptr<checkpoint> saved;
  };

  using settings = c10::CachingAllocator::AcceleratorAllocatorConfig;

  static constexpr std::size_t most_devices = std::numeric_limits<index>::max() + 1;
  static inline device_allocator* instance = nullptr;

  static void drop(void* pointer) {
    if (pointer == nullptr) return;
    if (const c10::impl::PyInterpreter* const tracer = c10::impl::GPUTrace::get_trace())
      (*tracer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(pointer));
    const call_site site = instance->history_.site(history::detail::ALL);
    if (const std::optional<receipt> freed = instance->memory_.free(pointer, site)) report(*freed, -1);
  }

  static c10::DataPtr own(void* pointer, index device) {
    return {pointer, pointer, &drop, {c10::kCUDA, device}};
  }

  static void report(const receipt& block, std::int64_t sign) {
    c10::reportMemoryUsageToProfiler(block.pointer, sign * static_cast<std::int64_t>(block.size),
                                     block.live_bytes, block.reserved_bytes,
                                     {c10::kCUDA, static_cast<index>(block.device)});
  }

  [[nodiscard]] bool caches() const noexcept { return enabled_ && !never_caches_; }

  theirs::CUDAAllocator& started_stock() {
    std::call_once(stock_started_, [&] { stock_.init(device_count_); });
    return stock_;
  }

  [[nodiscard]] int checked(int device) const {
    TORCH_CHECK(device >= 0 && device < device_count_, "cupool: invalid device argument ", device,
                device_count_ != 0 ? "" : ": PyTorch has not started CUDA");
    return device;
  }

  /// Null also once CUDA may no longer be called, when graphs and pools are still destroyed.
  device_memory* if_used(int device) { return memory_.find_device(checked(device)); }

  device_memory& on(int device) {
    std::atomic<device_memory*>& known = devices_[checked(device)];
    if (known == nullptr) {
      device_memory& made = memory_.device(device);
      apply_fraction(made, device);
      known = &made;
    }
    return *known;
  }

  void apply_fraction(device_memory& memory, int device) {
    const double fraction = fractions_[device];
    const auto total = [&] { return static_cast<double>(getMemoryInfo(static_cast<index>(device)).second); };
    memory.set_limit(fraction < 1 ? static_cast<std::size_t>(fraction * total()) : SIZE_MAX);
  }

  /// With this variable, NCCL registers every segment that it hears of. PyTorch ignores it if it was asked
  /// for expandable segments.
  void notice_registration() {
    for (const char* name :
         {"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK"}) {
      const char* const value = std::getenv(name);
      if (value != nullptr && std::string_view{"1yYtT"}.find(*value) != std::string_view::npos &&
          !theirs::CUDAAllocatorConfig::expandable_segments())
        memory_.allow_registration();
    }
  }

  void* serve(request wanted) {
    if (wanted.bytes == 0) return nullptr;
    wanted.site = history_.site(history::detail::STATE);
    const history::cause of_growth{wanted.site};
    wanted.fixed = !settings::use_expandable_segments();
    receipt block;
    try {
      block = on(wanted.stream.device).allocate(wanted);
    } catch (const std::bad_alloc& error) {
      throw_out_of_memory(wanted, error.what());
    }
    report(block, +1);
    if (const c10::impl::PyInterpreter* const tracer = c10::impl::GPUTrace::get_trace())
      (*tracer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<std::uintptr_t>(block.pointer));
    return block.pointer;
  }

  [[noreturn]] void throw_out_of_memory(const request& wanted, const char* reason) {
    const auto device = static_cast<index>(wanted.stream.device);
    const auto [free, total] = getMemoryInfo(device);
    const double fraction = getMemoryFraction(device);
    const theirs::DeviceStats now = getDeviceStats(device);
    history_.record(history::entry::OOM, device, free, wanted.bytes, {no_private_pool, wanted.stream.handle},
                    wanted.site);
    c10::reportOutOfMemoryToProfiler(static_cast<std::int64_t>(wanted.bytes), now.allocated_bytes[0].current,
                                     now.reserved_bytes[0].current, {c10::kCUDA, device});
    std::unique_lock lock{shared_.mutex};
    const std::vector<theirs::OutOfMemoryObserver> observers = observers_;
    lock.unlock();
    const auto allowed = static_cast<std::size_t>(fraction * static_cast<double>(total));
    for (const theirs::OutOfMemoryObserver& observer : observers)
      observer(device, wanted.bytes, allowed, free);
    // It begins as PyTorch's does. Libraries that search for a batch size look for those words.
    using c10::CachingAllocator::format_size;
    C10_THROW_ERROR(
        OutOfMemoryError,
        c10::str("CUDA out of memory. Tried to allocate ", format_size(wanted.bytes), ". GPU ",
                 wanted.stream.device, " has a total capacity of ", format_size(total), " of which ",
                 format_size(free), " is free. ", reason,
                 fraction < 1 ? " The memory fraction allows " + format_size(allowed) + "." : ""));
  }

  backend& shared_;
  engine& memory_;
  history& history_;
  theirs::CUDAAllocator& stock_;
  std::once_flag stock_started_;
  std::atomic<int> device_count_{0};
  std::atomic<bool> enabled_{true};
  const bool never_caches_ = c10::utils::check_env("PYTORCH_NO_CUDA_MEMORY_CACHING") == true;
  std::array<std::atomic<device_memory*>, most_devices> devices_{};
  std::array<std::atomic<double>, most_devices> fractions_{};
  std::vector<theirs::OutOfMemoryObserver> observers_;  ///< Guarded by the backend's mutex.
};

}  // namespace cupool::python
