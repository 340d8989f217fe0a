// What the parts of a checker share, and where one of its calls can launch.
#pragma once

#include "block_ledger.hpp"
#include "checker.hpp"
#include "faults.hpp"
#include "launch_log.hpp"
#include "turns.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// The stream on which a call launches.
struct venue : eager_stream {
  /// The stream is the service's, and the call waits for its launches.
  bool is_synchronous;

  /// As the keeper takes it.
  [[nodiscard]] CUstream for_release() const noexcept { return is_synchronous ? nullptr : handle; }
};

struct checker_state {
  block_keeper& keeper;
  service_context& service;
  const check_settings settings;
  std::atomic<bool> gets_notes{false};  ///< Of frees.
  std::atomic<int> shortages{0};        ///< The requests that have found no room at first.
  turns hands;

  /// It comes before the launch log's locks and the keeper's. Only `examine` launches while it has it.
  alignas(64) mutable mutex lock;
  block_ledger blocks CUPOOL_GUARDED_BY(lock);

  checker_state(block_keeper& of, service_context& in, const check_settings& wanted)
      : keeper{of},
        service{in},
        settings{wanted},
        blocks{wanted.quarantine_size},
        logs_{std::make_unique<launch_log>(process_wide<device_kits>().of(in))} {
    log_ = logs_[0].get();
  }

  /// It may be from before a device reset. Makes no driver call.
  [[nodiscard]] launch_log& last_log() const noexcept { return *log_.load(std::memory_order_acquire); }

  launch_log& log() CUPOOL_UNLOCKED {
    launch_log& last = last_log();
    if (!last.kit().context.destroyed()) return last;
    last.salvage();
    report_findings();
    auto made = std::make_unique<launch_log>(process_wide<device_kits>().of(service));
    const mutex_lock held{lock};
    if (log_ != &last) return *log_;
    if (settings.ends_with_context) blocks.clear();
    logs_ = {std::move(made), std::move(logs_[0])};
    return *(log_ = logs_[0].get());
  }

  /// Unlike `log`, it does not start the context again.
  void forget_lost_blocks() noexcept {
    if (!settings.ends_with_context) return;
    const mutex_lock held{lock};
    if (last_log().kit().context.status() == CUDA_ERROR_CONTEXT_IS_DESTROYED) blocks.clear();
  }

  /// Empty where a launch would do harm: in a capture, whose forks could no longer be joined, and in another
  /// context, which may not reach the memory. Otherwise `last_log` is that of the present context.
  std::optional<venue> locate(CUstream stream) CUPOOL_UNLOCKED {
    unsigned long long id = 0;
    if (stream != nullptr && surely_not_capturing(stream) && try_get_id(stream, id) && last_log().knows(id))
      return venue{{stream, id}, /*is_synchronous=*/false};
    const device_kit& kit = log().kit();
    if (stream == nullptr) return venue{kit.service(), /*is_synchronous=*/true};
    const driver_scope scope{service};
    if (scope.borrowed_context() && is_default_stream(stream)) return std::nullopt;
    const stream_identity found = identify(stream);
    if (!found.eager() || regular_context_of(stream).id != kit.context.id) return std::nullopt;
    return venue{{stream, found.id}, /*is_synchronous=*/false};
  }

  launch_mark run(const venue& here, const sweep_plan& plan) const CUPOOL_UNLOCKED {
    const launch_mark mark = last_log().run(here, plan);
    if (here.is_synchronous) last_log().await(mark);
    return mark;
  }

  // These spare most allocations the lock.
  [[nodiscard]] bool has_unpoisoned() const noexcept CUPOOL_UNANALYSED {
    return blocks.any(&quarantine::has_unpoisoned);
  }
  [[nodiscard]] bool has_spares() const noexcept CUPOOL_UNANALYSED {
    return blocks.any(&quarantine::has_spares);
  }
  [[nodiscard]] bool is_over_budget() const noexcept CUPOOL_UNANALYSED {
    return blocks.any(&quarantine::is_over_budget);
  }

  /// With no lock held.
  void report_findings() noexcept try {
    for (const finding& found : last_log().take_findings()) {
      const memory_fault fault = bad_write_to(copy_of(*found.block), found.address);
      if (is_expected(fault)) continue;
      report(fault);
      const mutex_lock held{lock};
      if (unclaimed_.size() < most_unclaimed) unclaimed_.push_back(fault);
    }
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }

  std::vector<memory_fault> claim_faults() {
    const mutex_lock held{lock};
    return std::exchange(unclaimed_, {});
  }

  block_origin copy_of(const checked_block& block) const {
    const mutex_lock held{lock};
    return block;
  }

 private:
  static constexpr std::size_t most_unclaimed = 100;

  /// The second is from before the last reset. Another thread may not have noticed that yet.
  std::array<std::unique_ptr<launch_log>, 2> logs_ CUPOOL_GUARDED_BY(lock);
  std::vector<memory_fault> unclaimed_ CUPOOL_GUARDED_BY(lock);
  alignas(64) std::atomic<launch_log*> log_{nullptr};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
