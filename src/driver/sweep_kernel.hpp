// The library's one kernel, which writes and verifies patterns. It is PTX, which the driver compiles, so a
// build needs no nvcc.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>

#include "context.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// In pinned memory, for a kernel to write and the CPU to read.
using shared_word = std::atomic<std::uint64_t>;

/// A word that only grows, and a value that it may have reached.
struct milestone {
  shared_word* word = nullptr;
  std::uint64_t value = 0;
};

/// `count` windows of memory, of any alignment, which are to have a pattern.
struct sweep {
  std::uint64_t begin, window, stride;
  std::uint32_t count;
  std::uint32_t pattern;  ///< Of each aligned word.
  /// If there is one, it is lowered to the first address that had something else.
  shared_word* first_bad = nullptr;
  /// If it has a word, the sweep is left out unless that has reached the value.
  milestone only_after{};
};

inline constexpr std::size_t most_sweeps = 12;

/// The kernel's parameter.
struct sweep_order {
  milestone start;     ///< Reached once the kernel runs.
  shared_word* alarm;  ///< Set if any address was bad.
  std::array<sweep, most_sweeps> sweeps;
};
static_assert(sizeof(sweep) == 56 && sizeof(sweep_order) == 696, "the kernel has these sizes");

// Each row of the grid takes one sweep. A thread takes aligned pieces of 16 bytes. It goes byte by byte
// through one that crosses a window's edge, or that differs.
inline constexpr const char* sweep_kernel_text = R"ptx(
.version 7.0
.target sm_52
.address_size 64

.visible .entry cupool_check(.param .align 8 .b8 order[696]) {
  .shared .align 8 .u64 least;
  .reg .pred p, leads, fills, differs;
  .reg .b32 thread, group, row, width, count, pattern, a, b, c, d;
  .reg .b64 own, begin, window, stride, first_bad, word, value, seen;
  .reg .b64 each, total, piece, step, index, low, high, at, stop, first;

  mov.u32 thread, %tid.x;
  mov.u32 group, %ctaid.x;
  mov.u32 row, %ctaid.y;
  mov.u32 width, %ntid.x;
  setp.eq.u32 leads, thread, 0;
  or.b32 a, group, row;
  setp.eq.and.u32 p, a, 0, leads;
  ld.param.u64 word, [order];
  ld.param.u64 value, [order+8];
  @p st.volatile.global.u64 [word], value;

  mov.u64 own, order;
  mad.wide.u32 own, row, 56, own;
  ld.param.u64 begin, [own+24];
  ld.param.u64 window, [own+32];
  ld.param.u64 stride, [own+40];
  ld.param.u32 count, [own+48];
  ld.param.u32 pattern, [own+52];
  ld.param.u64 first_bad, [own+56];
  ld.param.u64 word, [own+64];
  ld.param.u64 value, [own+72];
  setp.eq.u64 fills, first_bad, 0;

  add.u64 each, window, 30;
  shr.u64 each, each, 4;
  cvt.u64.u32 total, count;
  mul.lo.u64 total, total, each;
  mul.wide.u32 piece, group, width;
  setp.ge.u64 p, piece, total;
  @p ret;

  setp.eq.u64 p, word, 0;
  @p bra BEGIN;
  @leads ld.volatile.global.u64 seen, [word];
  setp.ge.and.u64 p, seen, value, leads;
  bar.red.or.pred p, 0, p;
  @!p ret;

BEGIN:
  cvt.u64.u32 index, thread;
  add.u64 piece, piece, index;
  mov.u32 a, %nctaid.x;
  mul.wide.u32 step, a, width;
  mov.u64 first, -1;

PIECE:
  setp.ge.u64 p, piece, total;
  @p bra END;
  div.u64 index, piece, each;
  mad.lo.u64 low, index, stride, begin;
  add.u64 high, low, window;
  mul.lo.u64 index, index, each;
  sub.u64 index, piece, index;
  and.b64 at, low, -16;
  mad.lo.u64 at, index, 16, at;
  add.u64 stop, at, 16;
  add.u64 piece, piece, step;
  setp.lt.u64 p, at, low;
  setp.gt.or.u64 p, stop, high, p;
  @p bra EDGE;
  @fills st.global.v4.u32 [at], {pattern, pattern, pattern, pattern};
  @fills bra PIECE;
  ld.global.v4.u32 {a, b, c, d}, [at];
  setp.ne.u32 p, a, pattern;
  setp.ne.or.u32 p, b, pattern, p;
  setp.ne.or.u32 p, c, pattern, p;
  setp.ne.or.u32 p, d, pattern, p;
  @!p bra PIECE;

EDGE:
  max.u64 at, at, low;
  min.u64 stop, stop, high;
BYTE:
  setp.ge.u64 p, at, stop;
  @p bra PIECE;
  cvt.u32.u64 a, at;
  and.b32 a, a, 3;
  shl.b32 a, a, 3;
  bfe.u32 a, pattern, a, 8;
  mov.u32 b, 256;
  @!fills ld.global.u8 b, [at];
  setp.ne.u32 differs, a, b;
  @differs st.global.u8 [at], a;
  @differs min.u64 first, first, at;
  add.u64 at, at, 1;
  bra BYTE;

END:
  @fills ret;
  @leads st.shared.u64 [least], -1;
  setp.ne.u64 differs, first, -1;
  bar.red.or.pred p, 0, differs;
  @!p ret;
  @differs red.shared.min.u64 [least], first;
  bar.sync 0;
  @!leads ret;
  ld.shared.u64 first, [least];
  atom.global.min.u64 seen, [first_bad], first;
  membar.sys;
  ld.param.u64 word, [order+16];
  st.volatile.global.u64 [word], 1;
  ret;
}
)ptx";

/// It serves every context, and outlasts them.
class sweep_kernel {
 public:
  sweep_kernel() CUPOOL_UNLOCKED {
    CUlibrary library = nullptr;
    driver().library_load.or_throw(&library, sweep_kernel_text, nullptr, nullptr, 0, nullptr, nullptr, 0);
    driver().library_kernel.or_throw(&kernel_, library, "cupool_check");
  }

  /// A launch would do it, but could then wait for running kernels.
  void load_into_current_context() const CUPOOL_UNLOCKED {
    CUfunction function = nullptr;
    driver().kernel_function.or_throw(&function, kernel_);
  }

  /// Runs the first `count` sweeps, side by side.
  void launch(CUstream stream, sweep_order& order, std::size_t count) const CUPOOL_UNLOCKED {
    constexpr unsigned threads = 256, bytes_per_group = threads * 16, most_groups = 1024;
    std::uint64_t largest = 0;
    for (std::size_t i = 0; i < count; ++i)
      largest = std::max(largest, order.sweeps[i].window * order.sweeps[i].count);
    const auto groups =
        static_cast<unsigned>(std::min<std::uint64_t>(largest / bytes_per_group + 1, most_groups));
    void* parameter = &order;
    driver().launch_kernel.or_throw(reinterpret_cast<CUfunction>(kernel_), groups,
                                    static_cast<unsigned>(count), 1, threads, 1, 1, 0, stream, &parameter,
                                    nullptr);
  }

 private:
  CUkernel kernel_ = nullptr;
};

}  // namespace detail
CUPOOL_END_NAMESPACE
