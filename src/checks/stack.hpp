// The stack of an allocation or a free. Taking one is quick, and leaves the names for later.
#pragma once

#include <unwind.h>

#include <array>
#include <cstdint>
#include <cupool/detail/base/process.hpp>
#include <cupool/detail/base/sizes.hpp>
#include <cupool/detail/base/spin_lock.hpp>
#include <deque>
#include <mutex>
#include <optional>
#include <tuple>
#include <unordered_map>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

/// Both lists start with the innermost frame, and end at a null entry if they are not full.
struct call_stack {
  using interpreted_frames = std::array<const char*, 24>;

  std::array<std::uintptr_t, 40> native{};  ///< Return addresses.
  interpreted_frames interpreted{};         ///< Lines of text, which last until the process ends.

  [[nodiscard]] bool empty() const noexcept { return native[0] == 0; }

  friend bool operator<(const call_stack& a, const call_stack& b) noexcept {
    return std::tie(a.native, a.interpreted) < std::tie(b.native, b.interpreted);
  }
};

/// The compiler's unwinder takes longer for a deep stack than a launch does. So this remembers where it has
/// found each frame's caller, and asks it only about stacks that have a new frame. That needs a return
/// address just below the caller's stack pointer, as on x86-64; any other frame is always new.
class unwinder {
 public:
  using addresses = decltype(call_stack::native);

  /// From its caller up.
  CUPOOL_NOINLINE void unwind(addresses& found) {
    const frame caller{reinterpret_cast<std::uintptr_t>(__builtin_return_address(0)),
                       reinterpret_cast<std::uintptr_t>(__builtin_dwarf_cfa())};
    if (recall(caller, found)) return;
    walk all{caller};
    _Unwind_Backtrace(&walk::visit, &all);
    found = {};
    for (std::size_t i = 0; i < all.count; ++i) found[i] = all.frames[i].address;
    learn(all);
  }

 private:
  struct frame {
    std::uintptr_t address, stack_pointer;

    bool operator==(const frame& other) const noexcept {
      return address == other.address && stack_pointer == other.stack_pointer;
    }
  };
  struct frame_hash {
    std::size_t operator()(const frame& item) const noexcept {
      return item.address * fibonacci_hash + item.stack_pointer;
    }
  };

  struct known_frame {
    std::uintptr_t address;
    std::uintptr_t callers_stack_pointer;  ///< Zero for the outermost.
    known_frame* last_caller;              ///< It spares most steps a search.
  };

  struct walk {
    frame first;
    std::array<frame, std::tuple_size_v<addresses>> frames{};
    std::size_t count = 0;

    static _Unwind_Reason_Code visit(_Unwind_Context* context, void* state) {
      walk& self = *static_cast<walk*>(state);
      const frame found{_Unwind_GetIP(context), _Unwind_GetCFA(context)};
      if (found.address == 0) return _URC_END_OF_STACK;
      if (self.count != 0 || found.address == self.first.address) self.frames[self.count++] = found;
      return self.count == self.frames.size() ? _URC_END_OF_STACK : _URC_NO_REASON;
    }
  };

  /// A large model's training step has a tenth as many.
  static constexpr std::size_t most_frames_known = 100'000;

  /// After `alloca`, it can be a stale word of the same stack, which no known frame then matches.
  __attribute__((no_sanitize_address)) static std::uintptr_t word_below(
      std::uintptr_t stack_pointer) noexcept {
    return *(reinterpret_cast<const std::uintptr_t*>(stack_pointer) - 1);
  }

  bool recall(const frame& first, addresses& found) noexcept {
    known_frame* known = find(first);
    for (std::uintptr_t& address : found) {
      if (known == nullptr) return false;
      address = known->address;
      if (&address == &found.back() || known->callers_stack_pointer == 0) break;
      const frame caller{word_below(known->callers_stack_pointer), known->callers_stack_pointer};
      if (&address + 1 == &found.back()) return found.back() = caller.address, true;
      if (known->last_caller == nullptr || known->last_caller->address != caller.address)
        known->last_caller = find(caller);
      known = known->last_caller;
    }
    return true;
  }

  known_frame* find(const frame& wanted) noexcept {
    const auto found = known_.find(wanted);
    return found != known_.end() ? found->second : nullptr;
  }

  void learn(const walk& all) {
    if (frames_.size() > most_frames_known) known_.clear(), frames_.clear();
    const auto note = [&](const frame& callee, std::uintptr_t callers_stack_pointer) {
      known_frame* known = find(callee);
      if (known == nullptr) known_.emplace(callee, known = &frames_.emplace_back());
      *known = {callee.address, callers_stack_pointer, nullptr};
    };
    for (std::size_t i = 1; i < all.count; ++i) {
      const frame& caller = all.frames[i];
      if (caller.stack_pointer <= all.frames[i - 1].stack_pointer ||
          word_below(caller.stack_pointer) != caller.address)
        return;
      note(all.frames[i - 1], caller.stack_pointer);
    }
    if (all.count != 0 && all.count < all.frames.size()) note(all.frames[all.count - 1], 0);
  }

  std::deque<known_frame> frames_;  ///< Those of one stack lie side by side.
  std::unordered_map<frame, known_frame*, frame_hash> known_;
};

/// Thread-safe.
class stack_reader {
 public:
  static constexpr const char* process_wide_name = "stacks";

  /// Adds the calling thread's frames in an interpreter, whose lock it may take.
  std::atomic<void (*)(call_stack::interpreted_frames&) noexcept> interpreter{nullptr};

  /// Leaves it short if the host has no memory.
  void read(call_stack& stack) noexcept try {
    if (auto* const add_frames = interpreter.load()) add_frames(stack.interpreted);
    seat& own = seats_[own_seat()];
    const std::lock_guard lock{own.lock};
    if (!own.frames) own.frames.emplace();
    own.frames->unwind(stack.native);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch)
  }

 private:
  struct alignas(64) seat {
    spin_lock lock;
    std::optional<unwinder> frames;
  };

  std::array<seat, all_seats> seats_;
};

inline call_stack read_stack() noexcept {
  call_stack stack;
  process_wide<stack_reader>().read(stack);
  return stack;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
