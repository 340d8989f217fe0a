// From what a checker has found to what the handler gets.
#pragma once

#include <algorithm>
#include <map>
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

/// The largest first. Stacks count as one if they read the same: they can differ in the frames that are left
/// out, as when an interpreter has specialised a call.
inline std::vector<memory_fault> leaks_among(std::vector<block_origin> blocks) {
  std::sort(blocks.begin(), blocks.end(), [](auto& a, auto& b) { return a.serial < b.serial; });
  std::vector<memory_fault> leaks;
  std::map<std::pair<call_stack, std::string>, std::size_t> by_stack;
  std::map<std::pair<std::vector<std::string>, std::string>, std::size_t> by_text;
  for (const block_origin& block : blocks) {
    const auto [known, is_new_stack] = by_stack.try_emplace({block.allocated_by, block.scope});
    if (is_new_stack) {
      memory_fault leak = fault_in(block, fault_kind::leak);
      leak.bytes = leak.blocks = 0;
      const auto [named, is_new_text] =
          by_text.try_emplace({leak.allocation_stack, leak.scope}, leaks.size());
      if (is_new_text) leaks.push_back(std::move(leak));
      known->second = named->second;
    }
    leaks[known->second].bytes += block.bytes;
    ++leaks[known->second].blocks;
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
