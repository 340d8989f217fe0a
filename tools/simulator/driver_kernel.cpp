// The library's one kernel, whose sweeps are reads and writes like any other.
#include <simulator/accesses.hpp>
#include <simulator/entry_point.hpp>
#include <src/driver/sweep_kernel.hpp>

namespace cupool::simulator {
namespace {

/// A program names a pattern of equal bytes by that byte.
std::uint32_t value_of(std::uint32_t pattern) {
  const std::uint32_t byte = pattern & 0xffU;
  return pattern == byte * 0x01010101U ? byte : pattern;
}

/// The GPU may find a milestone reached that the stream does not follow. A sweep is then harmless.
bool has_reached(world& w, const stream& on, const detail::milestone& point) {
  if (point.word == nullptr || *point.word > point.value) return true;
  return *point.word == point.value && on.before.follows(w.milestones.at(point.word));
}

/// Null if all of `where` has the value.
std::uintptr_t first_without(world& w, range where, std::uint32_t value) {
  std::uintptr_t address = where.begin;
  for (const range piece : translate(w, where)) {
    std::uintptr_t good_until = piece.begin;
    w.memory.inspect_parts(piece, [&](range part, const history& past) {
      if (part.begin == good_until && past.value == value) good_until = part.end;
    });
    if (good_until != piece.end) return address + good_until - piece.begin;
    address += piece.size();
  }
  return 0;
}

void run_sweep(world& w, stream& on, const detail::sweep& what, detail::shared_word& alarm) {
  const std::uint32_t value = value_of(what.pattern);
  for (std::uint64_t i = 0; i < what.count; ++i) {
    const range window{what.begin + i * what.stride, what.begin + i * what.stride + what.window};
    const std::uintptr_t bad = what.first_bad != nullptr ? first_without(w, window, value) : 0;
    perform(w, &on, {window, /*is_write=*/what.first_bad == nullptr || bad != 0, value});
    if (bad == 0) continue;
    *what.first_bad = std::min<std::uint64_t>(*what.first_bad, bad);
    alarm = 1;
  }
}

CUresult launch(world& w, CUfunction /*kernel*/, unsigned /*groups*/, unsigned count, unsigned /*depth*/,
                unsigned /*x*/, unsigned /*y*/, unsigned /*z*/, unsigned /*shared*/, CUstream handle,
                void** parameters, void** /*extra*/) {
  if (const CUresult status = w.context_status()) return status;
  const auto& order = *static_cast<const detail::sweep_order*>(parameters[0]);
  return queue_on(w, handle, [&](stream& on) {
    for (unsigned i = 0; i < count; ++i) {
      if (has_reached(w, on, order.sweeps.at(i).only_after)) run_sweep(w, on, order.sweeps[i], *order.alarm);
    }
    *order.start.word = order.start.value;
    w.milestones[order.start.word] = w.enqueue(on);
    return ok;
  });
}

}  // namespace

void define_kernel(const detail::driver_api& api) {
  define(api.library_load, fails::when_told,
         [](world& w, CUlibrary* out, auto...) { return answer(out, w.new_handle<CUlibrary>()); });
  define(api.library_kernel, fails::when_told, [](world& w, CUkernel* out, CUlibrary, const char*) {
    return answer(out, w.new_handle<CUkernel>());
  });
  define(api.kernel_function, fails::with_the_gpu,
         [](world& w, CUfunction* out, CUkernel) { return answer(out, w.new_handle<CUfunction>()); });
  define(api.launch_kernel, fails::with_the_gpu, calling<launch>);
}

}  // namespace cupool::simulator
