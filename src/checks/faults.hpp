// From what a checker has found to what the handler gets.
#pragma once

#include <algorithm>
#include <set>

#include "checked_block.hpp"
#include "symbols.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline memory_fault fault_in(const block_origin& block, fault_kind kind) {
  auto& symbols = process_wide<symbol_table>();
  memory_fault fault;
  fault.kind = kind;
  fault.pointer = block.pointer();
  fault.bytes = block.bytes;
  fault.scope = block.scope;
  fault.stream = block.stream;
  fault.free_stream = block.free_stream;
  fault.allocation_stack = symbols.lines_of(block.allocated_by);
  fault.free_stack = symbols.lines_of(block.freed_by);
  return fault;
}

inline memory_fault bad_write_to(const block_origin& block, std::uintptr_t address) {
  memory_fault fault = fault_in(block, address < block.address  ? fault_kind::write_before_start
                                       : address >= block.end() ? fault_kind::write_past_end
                                                                : fault_kind::write_after_free);
  fault.offset = static_cast<std::ptrdiff_t>(address - block.address);
  return fault;
}

/// The largest first.
inline std::vector<memory_fault> leaks_among(std::vector<block_origin> blocks) {
  const auto origin = [](const block_origin& block) { return std::tie(block.allocated_by, block.scope); };
  std::sort(blocks.begin(), blocks.end(), [&](const block_origin& a, const block_origin& b) {
    return std::pair{origin(a), a.serial} < std::pair{origin(b), b.serial};
  });
  std::vector<memory_fault> leaks;
  for (auto first = blocks.begin(); first != blocks.end();) {
    memory_fault& leak = leaks.emplace_back(fault_in(*first, fault_kind::leak));
    const auto shared = origin(*first);
    for (++first; first != blocks.end() && !(shared < origin(*first)); ++first) {
      leak.bytes += first->bytes;
      ++leak.blocks;
    }
  }
  std::stable_sort(leaks.begin(), leaks.end(), [](auto& a, auto& b) { return a.bytes > b.bytes; });
  return leaks;
}

struct fault_filter {
  static constexpr const char* process_wide_name = "fault filter";

  std::atomic<bool (*)(const memory_fault&)> is_expected{nullptr};
};

inline bool is_expected(const memory_fault& fault) {
  const auto test = process_wide<fault_filter>().is_expected.load();
  return test != nullptr && test(fault);
}

/// A bug in a loop would otherwise bury all else.
struct printed_faults {
  static constexpr const char* process_wide_name = "printed faults";

  mutex lock;
  std::set<std::tuple<fault_kind, std::vector<std::string>, std::string>> origins CUPOOL_GUARDED_BY(lock);
};

inline void report(const memory_fault& fault) {
  if (const memory_fault_handler handler = process().memory_fault_handler) return handler(fault);
  auto& printed = process_wide<printed_faults>();
  const mutex_lock lock{printed.lock};
  if (printed.origins
          .emplace(fault.kind, fault.allocation_stack, fault.kind == fault_kind::leak ? fault.scope : "")
          .second)
    std::fputs(fault.report().c_str(), stderr);
}

}  // namespace detail
CUPOOL_END_NAMESPACE
