#include <algorithm>
#include <atomic>
#include <chrono>
#include <core/rig.hpp>
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <stdexcept>
#include <support/contexts.hpp>
#include <thread>
#include <vector>

namespace cupool::test {
namespace {

void check(cudaError_t status, const char* call) {
  if (status != cudaSuccess) throw std::runtime_error{std::string{call} + ": " + cudaGetErrorName(status)};
}
#define CHECKED(call) check(call, #call)

/// In mapped host memory.
struct signals {
  volatile unsigned unblocked;
  volatile unsigned wrong_data;
};

__device__ std::uint64_t nanoseconds() {
  std::uint64_t now = 0;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

__global__ void spin(std::uint64_t longest, const signals* shared, unsigned until) {
  for (const std::uint64_t start = nanoseconds();
       nanoseconds() - start < longest && shared->unblocked < until;) {
  }
}

__global__ void fill(std::uint8_t* data, std::size_t bytes, std::uint8_t value) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes; i += gridDim.x * blockDim.x)
    data[i] = value;
}

__global__ void compare(const std::uint8_t* data, std::size_t bytes, std::uint8_t value, signals* shared) {
  bool wrong = false;
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < bytes; i += gridDim.x * blockDim.x) {
    wrong = wrong || data[i] != value;
  }
  if (wrong) shared->wrong_data = 1;
}

__global__ void compare_late(const volatile std::uint8_t* data, std::uint8_t value, signals* shared) {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
  for (const std::uint64_t start = nanoseconds(); data != nullptr && nanoseconds() - start < 20'000'000;) {
  }
  if (data != nullptr && *data != value) shared->wrong_data = 1;
}

__global__ void crash() { asm volatile("trap;"); }

unsigned blocks_for(std::size_t bytes) {
  return static_cast<unsigned>(std::min<std::size_t>(bytes / 4096 + 1, 512));
}

}  // namespace

struct rig::state {
  signals* shared = nullptr;
  std::mutex mutex;
  std::set<CUstream> streams;
  std::map<CUcontext, made_context> contexts;
  std::atomic<bool> wrong_on_cpu{false};

  void start() {
    CHECKED(cudaMallocHost(&shared, sizeof *shared));
    shared->unblocked = 0;
    shared->wrong_data = 0;
    load_kernels();
  }

  /// A kernel's first launch in a context can wait for running work, and so hide a race.
  void load_kernels() const {
    spin<<<1, 1>>>(0, shared, 0);
    compare_late<<<1, 1>>>(nullptr, 0, shared);
    fill<<<1, 1>>>(nullptr, 0, 0);
    compare<<<1, 1>>>(nullptr, 0, 0, shared);
    CHECKED(cudaDeviceSynchronize());
  }
};

bool rig::available() {
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count != 0;
}

rig::rig() : state_{std::make_unique<state>()} { state_->start(); }

rig::~rig() {
  unblock();
  for (CUstream stream : state_->streams) {
    cudaStreamCaptureStatus status{};
    cudaGraph_t abandoned = nullptr;
    if (cudaStreamIsCapturing(stream, &status) == cudaSuccess && status != cudaStreamCaptureStatusNone) {
      cudaStreamEndCapture(stream, &abandoned);
    }
    cudaStreamDestroy(stream);
  }
  cudaDeviceSynchronize();
  cudaFreeHost(state_->shared);
  cudaGetLastError();
}

CUstream rig::stream(bool blocking) {
  cudaStream_t created = nullptr;
  CHECKED(cudaStreamCreateWithFlags(&created, blocking ? cudaStreamDefault : cudaStreamNonBlocking));
  const std::lock_guard lock{state_->mutex};
  return *state_->streams.insert(created).first;
}

void rig::destroy(CUstream stream) {
  {
    const std::lock_guard lock{state_->mutex};
    state_->streams.erase(stream);
  }
  CHECKED(cudaStreamDestroy(stream));
}

void rig::synchronize(CUstream stream) { CHECKED(cudaStreamSynchronize(stream)); }

void rig::wait(CUstream stream, CUstream other) {
  cudaEvent_t event = nullptr;
  CHECKED(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  CHECKED(cudaEventRecord(event, other));
  CHECKED(cudaStreamWaitEvent(stream, event));
  CHECKED(cudaEventDestroy(event));
}

void rig::adopt_thread() { CHECKED(cudaSetDevice(0)); }

CUcontext rig::enter_new_context(context_kind which) {
  const made_context made =
      which == context_kind::green ? made_context::green_part() : made_context::regular();
  CALL_DRIVER(cuCtxSetCurrent, made.handle);
  state_->load_kernels();
  const std::lock_guard lock{state_->mutex};
  state_->contexts[made.handle] = made;
  return made.handle;
}

void rig::enter(CUcontext context) { CALL_DRIVER(cuCtxSetCurrent, context); }

void rig::destroy(CUcontext context) {
  const std::lock_guard lock{state_->mutex};
  state_->contexts.extract(context).mapped().destroy();
}

void rig::host_function(CUstream stream, const std::function<void()>& call) {
  std::function<void()> copy = call;
  CHECKED(
      cudaLaunchHostFunc(stream, [](void* data) { (*static_cast<std::function<void()>*>(data))(); }, &copy));
  synchronize(stream);
}

void rig::busy(CUstream stream, unsigned length) {
  spin<<<1, 1, 0, stream>>>(length * 200'000ULL, state_->shared, ~0U);
}

void rig::block(CUstream stream) {
  spin<<<1, 1, 0, stream>>>(3'000'000'000, state_->shared, state_->shared->unblocked + 1);
}

void rig::unblock() { state_->shared->unblocked = state_->shared->unblocked + 1; }
bool rig::is_busy(CUstream stream) { return cudaStreamQuery(stream) == cudaErrorNotReady; }

void rig::write(CUstream stream, void* pointer, std::size_t bytes, std::uint8_t value) {
  if (stream == cpu) {
    std::memset(pointer, value, bytes);
  } else {
    fill<<<blocks_for(bytes), 256, 0, stream>>>(static_cast<std::uint8_t*>(pointer), bytes, value);
  }
}

void rig::expect(CUstream stream, const void* pointer, std::size_t bytes, std::uint8_t value) {
  const auto* const data = static_cast<const std::uint8_t*>(pointer);
  if (stream != cpu) {
    compare<<<blocks_for(bytes), 256, 0, stream>>>(data, bytes, value, state_->shared);
  } else if (std::any_of(data, data + bytes, [&](std::uint8_t byte) { return byte != value; })) {
    state_->wrong_on_cpu = true;
  }
}

void rig::copy(CUstream stream, void* to, const void* from, std::size_t bytes, std::uint8_t expected) {
  CHECKED(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream));
  expect(stream, to, bytes, expected);
}

void rig::begin_capture(CUstream stream, bool global) {
  CHECKED(cudaStreamBeginCapture(stream,
                                 global ? cudaStreamCaptureModeGlobal : cudaStreamCaptureModeThreadLocal));
}

rig::graph rig::end_capture(CUstream stream) {
  cudaGraph_t captured = nullptr;
  if (cudaStreamEndCapture(stream, &captured) != cudaSuccess) cudaGetLastError();
  return {captured};
}

void rig::expect_late(CUstream stream, const void* pointer, std::uint8_t value, CUstream waiter,
                      early_edge how) {
  cudaEvent_t started = nullptr;
  CHECKED(cudaEventCreateWithFlags(&started, cudaEventDisableTiming));
  cudaLaunchAttribute attribute{};
  if (how == early_edge::programmatic) {
    attribute.id = cudaLaunchAttributeProgrammaticEvent;
    attribute.val.programmaticEvent.event = started;
  } else {
    attribute.id = cudaLaunchAttributeLaunchCompletionEvent;
    attribute.val.launchCompletionEvent.event = started;
  }
  const cudaLaunchConfig_t config{1, 1, 0, stream, &attribute, 1};
  CHECKED(cudaLaunchKernelEx(&config, compare_late, static_cast<const std::uint8_t*>(pointer), value,
                             state_->shared));
  CHECKED(cudaStreamWaitEvent(waiter, started));
  CHECKED(cudaEventDestroy(started));
}

void rig::empty_kernel(CUstream stream, bool programmatic) {
  cudaLaunchAttribute attribute{};
  attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attribute.val.programmaticStreamSerializationAllowed = programmatic ? 1 : 0;
  const cudaLaunchConfig_t config{1, 1, 0, stream, &attribute, 1};
  CHECKED(cudaLaunchKernelEx(&config, compare_late, nullptr, std::uint8_t{}, state_->shared));
}

void rig::weaken_dependencies(CUstream stream) {
  CUstreamCaptureStatus status{};
  const CUgraphNode* nodes = nullptr;
  const CUgraphEdgeData* edges = nullptr;
  std::size_t count = 0;
  CALL_DRIVER(cuStreamGetCaptureInfo_v3, stream, &status, nullptr, nullptr, &nodes, &edges, &count);
  std::vector<CUgraphNode> same(nodes, nodes + count);
  std::vector<CUgraphEdgeData> weaker(count);
  for (CUgraphEdgeData& edge : weaker) edge.from_port = CU_GRAPH_KERNEL_NODE_PORT_LAUNCH_ORDER;
  CALL_DRIVER(cuStreamUpdateCaptureDependencies_v2, stream, same.data(), weaker.data(), count,
              CU_STREAM_SET_CAPTURE_DEPENDENCIES);
}

rig::graph rig::clone(graph original) {
  cudaGraph_t copy = nullptr;
  CHECKED(cudaGraphClone(&copy, static_cast<cudaGraph_t>(original.handle)));
  return {copy};
}

rig::graph rig::instantiate(graph original) {
  cudaGraphExec_t executable = nullptr;
  CHECKED(cudaGraphInstantiate(&executable, static_cast<cudaGraph_t>(original.handle)));
  return {executable, true};
}

void rig::launch(graph executable, CUstream stream) {
  CHECKED(cudaGraphLaunch(static_cast<cudaGraphExec_t>(executable.handle), stream));
}

void rig::destroy(graph item) {
  CHECKED(item.executable ? cudaGraphExecDestroy(static_cast<cudaGraphExec_t>(item.handle))
                          : cudaGraphDestroy(static_cast<cudaGraph_t>(item.handle)));
}

rig::graph rig::update(graph executable, graph definition) {
  cudaGraphExecUpdateResultInfo info{};
  CHECKED(cudaGraphExecUpdate(static_cast<cudaGraphExec_t>(executable.handle),
                              static_cast<cudaGraph_t>(definition.handle), &info));
  return executable;
}

void rig::reset_device() {
  CHECKED(cudaDeviceReset());
  state_->streams.clear();
  state_->shared = nullptr;
}

void rig::restart_device() { state_->start(); }

void rig::raise_sticky_error() {
  crash<<<1, 1>>>();
  cudaDeviceSynchronize();
}

bool rig::is_managed(const void* pointer) {
  cudaPointerAttributes attributes{};
  CHECKED(cudaPointerGetAttributes(&attributes, pointer));
  return attributes.type == cudaMemoryTypeManaged;
}

std::uint64_t rig::driver_calls() { return 0; }

bool rig::eventually(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 2000; ++tries) {
    if (condition()) return true;
    std::this_thread::sleep_for(std::chrono::milliseconds{1});
  }
  return false;
}

std::string rig::faults() {
  unblock();
  cudaError_t status = cudaDeviceSynchronize();
  if (status == cudaSuccess) status = cudaGetLastError();
  if (status != cudaSuccess) return cudaGetErrorName(status);
  const bool wrong = state_->shared->wrong_data != 0 || state_->wrong_on_cpu.exchange(false);
  state_->shared->wrong_data = 0;
  return wrong ? "a read found other data" : "";
}

}  // namespace cupool::test
