// What the parts of a checker share, and where one of its calls can launch.
#pragma once

#include "block_ledger.hpp"
#include "checker.hpp"
#include "faults.hpp"
#include "launch_log.hpp"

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

  /// It comes before the launch log's locks and the keeper's. Only `examine` launches while it has it.
  mutable mutex lock;
  block_ledger blocks CUPOOL_GUARDED_BY(lock);

  checker_state(block_keeper& of, service_context& in, const check_settings& wanted)
      : keeper{of},
        service{in},
        settings{wanted},
        blocks{wanted.quarantine_size},
        log_{std::make_shared<launch_log>(process_wide<device_kits>().of(in))} {}

  /// It may be from before a device reset. Makes no driver call.
  std::shared_ptr<launch_log> last_log() const {
    const mutex_lock held{lock};
    return log_;
  }

  std::shared_ptr<launch_log> log() CUPOOL_UNLOCKED {
    const std::shared_ptr<launch_log> last = last_log();
    if (!last->kit().context.destroyed()) return last;
    last->salvage();
    report_findings(*last);
    auto made = std::make_shared<launch_log>(process_wide<device_kits>().of(service));
    const mutex_lock held{lock};
    if (log_ != last) return log_;
    if (settings.ends_with_context) blocks.clear();
    return log_ = std::move(made);
  }

  /// Empty where a launch would do harm: in a capture, whose forks could no longer be joined, and in another
  /// context, which may not reach the memory.
  std::optional<venue> locate(const launch_log& in, CUstream stream) const CUPOOL_UNLOCKED {
    const driver_scope scope{service};
    if (stream == nullptr) return venue{in.kit().service(), /*is_synchronous=*/true};
    if (scope.borrowed_context() && is_default_stream(stream)) return std::nullopt;
    const stream_identity found = identify(stream);
    if (!found.eager() || regular_context_of(stream).id != in.kit().context.id) return std::nullopt;
    return venue{{stream, found.id}, /*is_synchronous=*/false};
  }

  launch_mark run(launch_log& in, const venue& here, const sweep_plan& plan) const CUPOOL_UNLOCKED {
    const driver_scope scope{service};
    const launch_mark mark = in.run(here, plan);
    if (here.is_synchronous) in.await(mark);
    return mark;
  }

  /// With no lock held.
  void report_findings(launch_log& in) noexcept try {
    for (const finding& found : in.take_findings()) {
      const memory_fault fault = bad_write_to(copy_of(*found.block), found.address);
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

  std::shared_ptr<launch_log> log_ CUPOOL_GUARDED_BY(lock);
  std::vector<memory_fault> unclaimed_ CUPOOL_GUARDED_BY(lock);
};

}  // namespace detail
CUPOOL_END_NAMESPACE
