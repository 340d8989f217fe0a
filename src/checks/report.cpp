// The printed form of a fault.

#include <cuda.h>

#include <cupool/checks.hpp>
#include <cupool/detail/base/text.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

inline std::string headline_of(const memory_fault& fault) {
  const std::string size = std::to_string(fault.bytes) + (fault.bytes == 1 ? " byte" : " bytes");
  const std::string place =
      readable_address(fault.pointer) + (fault.scope.empty() ? "" : ", in scope " + fault.scope);
  if (fault.kind == fault_kind::leak) {
    return "a leak of " + size + " in " + std::to_string(fault.blocks) +
           (fault.blocks == 1 ? " block, at " : " blocks, the first at ") + place;
  }
  const char* const what = fault.kind == fault_kind::write_before_start ? "before the start"
                           : fault.kind == fault_kind::write_past_end   ? "past the end"
                                                                        : "after the free";
  return std::string{"a write "} + what + " of a block of " + size + " at " + place +
         "; the first bad byte is at offset " + std::to_string(fault.offset);
}

inline std::string account_of(const char* action, CUstream stream, const std::vector<std::string>& stack) {
  std::string text = std::string{"  "} + action +
                     (stream == nullptr                ? " synchronously"
                      : stream == CU_STREAM_LEGACY     ? " on the legacy stream"
                      : stream == CU_STREAM_PER_THREAD ? " on a per-thread stream"
                                                       : " on stream " + readable_address(stream)) +
                     " by\n";
  for (const std::string& frame : stack) text += "    " + frame + "\n";
  return text;
}

}  // namespace detail

std::string memory_fault::report() const {
  std::string text = "cupool: " + detail::headline_of(*this) + "\n" +
                     detail::account_of("allocated", stream, allocation_stack);
  if (!free_stack.empty()) text += detail::account_of("freed", free_stream, free_stack);
  if (kind != fault_kind::write_after_free) return text;
  return text + (free_stream == nullptr ? "  A synchronous free does not wait: if a stream still had work on "
                                          "the block, free it on that stream.\n"
                                        : "  If another stream wrote to it, declare that with record_stream, "
                                          "or wait for that stream before the free.\n");
}

CUPOOL_END_NAMESPACE
