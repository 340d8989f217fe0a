// Many threads on one pool, with every block's data checked. CUPOOL_STRESS_SECONDS sets the whole run's
// length.
#include <atomic>
#include <chrono>
#include <core/fixture.hpp>
#include <cstdlib>
#include <random>
#include <shared_mutex>
#include <thread>

using namespace cupool;
using namespace cupool::test;
using detail::driver;

namespace {

struct filled_block {
  void* pointer;
  std::size_t bytes;
  std::uint8_t value;
};

struct shared_state {
  rig& gpu;
  const subject& pool;
  bool capped;
  std::chrono::steady_clock::time_point deadline;
  std::shared_mutex no_device_wait{};  ///< Captures share it; a trim, which may break them, takes it alone.
  std::mutex mutex{};
  std::vector<std::pair<filled_block, CUevent>> mailbox{};
  std::atomic<std::uint64_t> operations{0};
  std::string error{};
};

class worker {
 public:
  worker(shared_state& shared, unsigned seed)
      : shared_{shared}, gpu_{shared.gpu}, pool_{shared.pool}, random_{seed} {}

  void run() {
    gpu_.adopt_thread();
    stream_ = gpu_.stream();
    side_ = gpu_.stream();
    for (; std::chrono::steady_clock::now() < shared_.deadline; ++shared_.operations) {
      try {
        step();
      } catch (const out_of_memory&) {
        if (!shared_.capped) throw;
        while (!blocks_.empty()) check_and_free(take(), stream_);
      }
    }
    while (!blocks_.empty()) check_and_free(take(), stream_);
  }

 private:
  void step() {
    const unsigned choice = random_() % 1000;
    if (blocks_.empty() || (choice < 430 && blocks_.size() < 24)) {
      blocks_.push_back(fill(choice % 16 == 0 ? nullptr : stream_));
    } else if (choice < 800) {
      check_and_free(take(), stream_);
    } else if (choice < 850) {
      read_on_the_side(take());
    } else if (choice < 930) {
      swap_with_another_thread();
    } else if (choice < 970) {
      gpu_.busy(choice % 2 == 0 ? stream_ : side_, 1);
    } else if (choice < 990) {
      gpu_.synchronize(stream_);
    } else if (choice < 994) {
      gpu_.wait(side_, stream_);
      gpu_.destroy(std::exchange(stream_, side_));
      side_ = gpu_.stream();
    } else if (choice < 999) {
      if (!shared_.capped) run_a_graph();
    } else if (random_() % 8 == 0) {
      const std::unique_lock lock{shared_.no_device_wait};
      pool_.trim();
    }
  }

  filled_block fill(CUstream from) {
    const std::size_t bytes =
        1 + random_() % (std::size_t{256} << random_() % (random_() % 16 == 0 ? 15 : 10));
    const filled_block block{pool_.allocate(from, bytes), bytes, static_cast<std::uint8_t>(random_())};
    gpu_.write(stream_, block.pointer, bytes, block.value);
    return block;
  }

  filled_block take() {
    std::swap(blocks_[random_() % blocks_.size()], blocks_.back());
    const filled_block block = blocks_.back();
    blocks_.pop_back();
    return block;
  }

  void check_and_free(const filled_block& block, CUstream stream) {
    gpu_.expect(stream, block.pointer, block.bytes, block.value);
    pool_.free(stream, block.pointer);
  }

  void read_on_the_side(const filled_block& block) {
    gpu_.wait(side_, stream_);
    gpu_.expect(side_, block.pointer, block.bytes, block.value);
    random_() % 2 == 0 ? pool_.record_stream(block.pointer, side_) : pool_.record_use(block.pointer, side_);
    pool_.free(stream_, block.pointer);
  }

  void swap_with_another_thread() {
    std::pair<filled_block, CUevent> parcel{take(), nullptr};
    driver().event_create.or_throw(&parcel.second, CU_EVENT_DISABLE_TIMING);
    driver().event_record.or_throw(parcel.second, stream_);
    {
      const std::lock_guard lock{shared_.mutex};
      if (shared_.mailbox.size() < 8) return shared_.mailbox.push_back(parcel);
      std::swap(parcel, shared_.mailbox[random_() % 8]);
    }
    driver().stream_wait_event.or_throw(stream_, parcel.second, 0);
    driver().event_destroy(parcel.second);
    blocks_.push_back(parcel.first);
  }

  void run_a_graph() {
    const std::shared_lock lock{shared_.no_device_wait};
    gpu_.begin_capture(stream_, false);
    for (int i = 0; i < 3; ++i) check_and_free(fill(stream_), stream_);
    const rig::graph definition = gpu_.end_capture(stream_);
    if (definition.handle == nullptr) throw std::runtime_error{"a capture was broken"};
    const rig::graph executable = gpu_.instantiate(definition);
    gpu_.launch(executable, side_);
    gpu_.destroy(definition);
    gpu_.destroy(executable);
  }

  shared_state& shared_;
  rig& gpu_;
  const subject& pool_;
  std::minstd_rand random_;
  CUstream stream_ = nullptr;
  CUstream side_ = nullptr;
  std::vector<filled_block> blocks_;
};

}  // namespace

TEST_CASE("sixteen threads never spoil each other's data", "[stress]") {
  checked_rig gpu;
  FOR_EVERY_POOL();
  const bool capped = GENERATE(false, true);
  CAPTURE(capped);
  const subject pool{which, capped_at(capped ? 64 * MiB : 0)};
  const char* const setting = std::getenv("CUPOOL_STRESS_SECONDS");
  const std::chrono::milliseconds share{(setting != nullptr ? std::stol(setting) : 2) * 1000 / 14};
  shared_state shared{gpu, pool, capped, std::chrono::steady_clock::now() + share};

  std::vector<std::thread> threads(16);
  unsigned seed = 0;
  for (std::thread& thread : threads) {
    thread = std::thread{[&shared, own = ++seed] {
      try {
        worker{shared, own}.run();
      } catch (const std::exception& error) {
        const std::lock_guard lock{shared.mutex};
        shared.error = error.what();
      }
    }};
  }
  for (std::thread& thread : threads) thread.join();
  REQUIRE(shared.error == nothing);
  CHECK(gpu.faults() == nothing);
  for (const auto& [block, event] : shared.mailbox) {
    pool.free(cpu, block.pointer);
    driver().event_destroy(event);
  }
  CHECK(pool.inconsistency() == nothing);
  CHECK(gpu.eventually([&] { return pool.drains(); }));
  if (setting != nullptr) WARN(shared.operations.load() << " operations");
}
