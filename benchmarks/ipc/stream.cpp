// A stream of 1 MiB buffers from a producer process to a consumer process on one GPU. The argument is how
// many buffers may be under way. Every method gives the same order, with the same words in shared memory: the
// consumer's stream waits for the producer's kernel, and memory is reused after the consumer's kernel.
#include <benchmark/benchmark.h>
#include <sys/wait.h>

#include <cstdio>
#include <cupool/cupool.hpp>
#include <cupool/ipc.hpp>
#include <deque>
#include <optional>
#include <src/ipc/board.hpp>

#include "kernels.hpp"

namespace {

using namespace cupool::ipc::detail;
namespace ipc = cupool::ipc;

constexpr unsigned buffers_per_batch = 2048;
constexpr unsigned widest_window = 256;

enum class method { cupool_channel, plain_driver, host_copy };

struct batch {
  method how;
  unsigned first;  ///< Buffers are numbered from 1 across all batches.
  unsigned window;
};

void require(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error{cudaGetErrorString(status)};
}

/// What both processes have. It is made before the fork, and started after it.
class process_end {
 public:
  ipc::channel channel;
  unique_fd socket;

  void start() {
    require(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    load_sharing();
    board_.emplace(board_file_.get(), stream_);
    require(cudaHostRegister(ring_, ring_bytes, cudaHostRegisterDefault));
    require(cudaMalloc(&staging_, buffer_bytes));
  }

  void start_producer() {
    start();
    cupool::memory_pool_properties properties;
    properties.allocation_handle_type = cudaMemHandleTypePosixFileDescriptor;
    resource_.emplace(cupool::device_memory_pool{0, properties});
    // Only for its driver pool, which has the release threshold raised.
    native_owner_.emplace(0, properties);
    native_ = native_owner_->get();
    const ipc::pool_handle handle = ipc::export_pool(*native_owner_);
    attachments attached;
    attached.add(handle.fd());
    tell('p', attached);
  }

  /// Says whether the consumer found every buffer intact.
  bool produce_batch(method how, unsigned window) {
    const batch order{how, next_, window};
    tell(order);
    std::deque<CUdeviceptr> lent;
    for (; next_ < order.first + buffers_per_batch; ++next_) {
      if (how == method::cupool_channel) {
        send_through_channel(next_, window);
        continue;
      }
      if (next_ - order.first >= window) take_back(next_ - window, lent);
      how == method::plain_driver ? lent.push_back(send_plainly(next_)) : send_by_copy(next_, window);
    }
    channel.wait_released();
    while (!lent.empty()) take_back(next_ - lent.size(), lent);
    return hear<bool>().value();
  }

  void run_consumer() {
    packet first;
    if (!next_packet(first)) return;
    start();
    sharing().import_pool.or_throw(&native_, reinterpret_cast<void*>(std::intptr_t{first.fds[0].get()}),
                                   CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
    while (const std::optional<batch> order = hear<batch>()) {
      for (unsigned number = order->first; number < order->first + buffers_per_batch; ++number) {
        if (order->how == method::cupool_channel) consume(stream_, channel.receive(stream_).data(), number);
        if (order->how == method::plain_driver) receive_plainly(number);
        if (order->how == method::host_copy) receive_by_copy(number, order->window);
      }
      tell(all_intact());
    }
  }

 private:
  static constexpr std::size_t ring_bytes = widest_window * buffer_bytes;

  static unsigned slot_of(unsigned number) { return number % slot_count; }

  void send_through_channel(unsigned number, unsigned window) {
    channel.wait_released(ipc::forever, window - 1);
    void* buffer = resource_->allocate(stream_, buffer_bytes);
    produce(stream_, buffer, number);
    channel.send(*resource_, buffer, buffer_bytes, stream_);
    resource_->deallocate(stream_, buffer, buffer_bytes);
  }

  CUdeviceptr send_plainly(unsigned number) {
    CUdeviceptr buffer = 0;
    driver().pool_allocate.or_throw(&buffer, buffer_bytes, native_, stream_);
    produce(stream_, reinterpret_cast<void*>(buffer), number);
    board_->set_after(stream_, stage::ready, slot_of(number), number);
    CUmemPoolPtrExportData data{};
    sharing().export_pointer.or_throw(&data, buffer);
    tell(data);
    return buffer;
  }

  void receive_plainly(unsigned number) {
    CUmemPoolPtrExportData data = hear<CUmemPoolPtrExportData>().value();
    CUdeviceptr buffer = 0;
    sharing().import_pointer.or_throw(&buffer, native_, &data);
    board_->wait_on(stream_, stage::ready, slot_of(number), number);
    consume(stream_, reinterpret_cast<void*>(buffer), number);
    driver().pool_free.or_throw(buffer, stream_);
    board_->set_after(stream_, stage::released, slot_of(number), number);
  }

  void send_by_copy(unsigned number, unsigned window) {
    produce(stream_, staging_, number);
    require(cudaMemcpyAsync(ring_ + number % window * buffer_bytes, staging_, buffer_bytes, cudaMemcpyDefault,
                            stream_));
    board_->set_after(stream_, stage::ready, slot_of(number), number);
    tell(number);
  }

  void receive_by_copy(unsigned number, unsigned window) {
    if (hear<unsigned>() != number) throw std::runtime_error{"the producer is gone"};
    board_->wait_on(stream_, stage::ready, slot_of(number), number);
    require(cudaMemcpyAsync(staging_, ring_ + number % window * buffer_bytes, buffer_bytes, cudaMemcpyDefault,
                            stream_));
    board_->set_after(stream_, stage::released, slot_of(number), number);
    consume(stream_, staging_, number);
  }

  void take_back(unsigned number, std::deque<CUdeviceptr>& lent) {
    for (const deadline until{std::chrono::seconds{10}};
         !board_->has_reached(stage::released, slot_of(number), number);) {
      if (until.passed()) throw std::runtime_error{"the consumer is gone"};
    }
    if (lent.empty()) return;
    driver().pool_free.or_throw(lent.front(), stream_);
    lent.pop_front();
  }

  template <class Value>
  void tell(const Value& value, const attachments& attached = {}) const {
    while (try_send(socket.get(), bytes_of(value), {}, attached) == transfer::would_block) {
      wait_for(socket.get(), POLLOUT, deadline{ipc::forever});
    }
  }

  bool next_packet(packet& into) const {
    transfer result = transfer::would_block;
    while ((result = try_receive(socket.get(), into)) == transfer::would_block) {
      wait_for(socket.get(), POLLIN, deadline{ipc::forever});
    }
    return result == transfer::done;
  }

  template <class Value>
  std::optional<Value> hear() const {
    packet received;
    return next_packet(received) ? std::optional{read_record<Value>(received.bytes())} : std::nullopt;
  }

  unique_fd board_file_ = board::create_file();
  char* ring_ = static_cast<char*>(
      ::mmap(nullptr, ring_bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  std::optional<board> board_;
  cudaStream_t stream_ = nullptr;
  void* staging_ = nullptr;
  std::optional<cupool::device_memory_resource> resource_;
  std::optional<cupool::device_memory_pool> native_owner_;
  CUmemoryPool native_ = nullptr;
  unsigned next_ = 1;
};

void measure(benchmark::State& state, process_end* producer, method how) {
  const auto window = static_cast<unsigned>(state.range(0));
  bool intact = producer->produce_batch(how, window);
  while (state.KeepRunningBatch(buffers_per_batch)) intact = producer->produce_batch(how, window) && intact;
  if (!intact) state.SkipWithError("the consumer found wrong data");
  state.SetItemsProcessed(state.iterations());
}

void run_benchmarks(process_end& producer) {
  producer.start_producer();
  for (const unsigned window : {4U, 16U, 64U, widest_window}) {
    for (const auto& [name, how] : {std::pair{"stream/cupool", method::cupool_channel},
                                    std::pair{"stream/plain_driver", method::plain_driver},
                                    std::pair{"stream/host_copy", method::host_copy}}) {
      benchmark::RegisterBenchmark(name, measure, &producer, how)
          ->Arg(window)
          ->Iterations(2 * buffers_per_batch)
          ->UseRealTime()
          ->Unit(benchmark::kMicrosecond);
    }
  }
  benchmark::RunSpecifiedBenchmarks();
}

}  // namespace

int main(int argc, char** argv) try {
  benchmark::Initialize(&argc, argv);
  process_end self;
  auto channels = ipc::channel_pair();
  auto sockets = make_socket_pair();
  const pid_t consumer = ::fork();
  if (consumer < 0) throw_errno("fork");
  self.channel = std::move(consumer == 0 ? channels.first : channels.second);
  self.socket = std::move(consumer == 0 ? sockets.first : sockets.second);
  channels = {};
  sockets = {};
  if (consumer == 0) {
    self.run_consumer();
    return 0;
  }
  run_benchmarks(self);
  self.socket.reset();
  ::waitpid(consumer, nullptr, 0);
} catch (const std::exception& failure) {
  std::fprintf(stderr, "%s\n", failure.what());
  return 1;
}
