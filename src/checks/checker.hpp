// The checks' facade. A checker stands between a program and one keeper of memory: it adds guards to each
// request, and delays each free.
//
// An allocation makes one launch, which writes the guards and the poison. So does a free, which verifies the
// guards, writes the poison, and verifies the stream's oldest blocks in quarantine. Launches take most of the
// time that checks cost, but neither can wait for a later call: the program may use a block right after its
// allocation, and destroy the stream right after a free.
#pragma once

#include <cuda.h>

#include <cupool/checks.hpp>
#include <cupool/detail/base/block_tag.hpp>
#include <cupool/properties.hpp>
#include <cupool/snapshot.hpp>
#include <functional>
#include <memory>
#include <optional>

#include "../backing/waiting.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class service_context;
struct checker_state;

enum class coverage { sampled, every_byte };

enum class give_way_depth {
  finished,  ///< A stream keeps the blocks that it may still use, since no other could have them yet.
  all,
  all_with_waits,  ///< For other threads, and for the devices if a loose block cannot be verified otherwise.
};

struct check_settings {
  coverage of_large_blocks = coverage::sampled;
  std::size_t quarantine_size = 0;
  /// If not, each block starts its allocation, as some of the driver's calls need.
  bool guards_fronts = true;
  /// A device reset destroys the blocks.
  bool ends_with_context = false;
  /// If not, the keeper has live blocks that the checker knows nothing of.
  bool sees_all_blocks = true;
};

/// Whose memory a checker hands out. `base` is what it has given the checker. Only `is_held` is called under
/// the checker's lock.
class block_keeper {
 public:
  /// Whether the GPU's primary context may write to a block that is allocated now.
  [[nodiscard]] virtual bool is_reachable() const { return true; }
  /// False if its limit leaves too little beside the live blocks.
  [[nodiscard]] virtual bool has_room_for(std::size_t /*bytes*/) const { return true; }

  /// Whether a freed block may serve a request that the keeper never sees.
  [[nodiscard]] virtual bool allows_reuse() const noexcept { return false; }

  /// A null stream means a synchronous call.
  virtual void release(CUstream stream, void* base) noexcept = 0;
  virtual void release_loosely(unsigned long long /*stream_id*/, void* base) noexcept {
    release(nullptr, base);
  }

  // These three are for a keeper whose blocks can have users besides the stream that frees them.

  /// Keeps the block from reuse until the work now queued on `stream` has ended.
  virtual void hold_behind(CUstream /*stream*/, void* /*base*/) {}
  /// Does that for the streams that were to be followed at its free.
  virtual void hold_for_recorded_streams(void* /*base*/) noexcept {}
  /// Whether anyone but that stream may still use it. Never blocks.
  [[nodiscard]] virtual bool is_held(void* /*base*/, unsigned long long /*stream_id*/) { return false; }

 protected:
  ~block_keeper() = default;
};

struct checked_request {
  CUstream stream;  ///< Null for a synchronous call.
  std::size_t bytes;
  std::size_t alignment = default_alignment;
  block_tag tag = block_tag::none;  ///< The free reports to that scope.
  waiting for_room = waiting::allowed;
};

/// Thread-safe. Any call can run the handler, and one that takes a stack can take Python's GIL.
class checker {
 public:
  /// Between the two, the quarantine gives way.
  enum class attempt { first, last };
  /// Gets that many bytes from the keeper. Null if there is no room, unless the last attempt throws.
  using taker = std::function<void*(std::size_t bytes, attempt which)>;
  /// As `block_cache::resize`.
  using resizer = std::function<bool(void*& base, std::size_t bytes)>;

  /// The frees of a block with this id go straight to the keeper.
  static constexpr unsigned long long no_stream_id = ~0ULL;

  checker(block_keeper& keeper, service_context& service, const check_settings& settings);
  checker(const checker&) = delete;
  checker& operator=(const checker&) = delete;
  ~checker();

  [[nodiscard]] const check_settings& settings() const noexcept;

  void* allocate(const checked_request& wanted, const taker& take);
  /// The block may have moved even if this says false, or throws.
  bool resize(CUstream stream, void*& pointer, std::size_t bytes, const resizer& change);

  // These two say false unless a live block starts there.
  bool free(CUstream stream, void* pointer) noexcept;
  /// Another stream may still use the block, until the next allocation of its size on the one with this id.
  /// By default, that is the allocating one.
  bool free_loosely(std::optional<unsigned long long> stream_id, void* pointer) noexcept;

  /// Takes the stack of a free that will reach this checker later, or under a lock. It gives the block's
  /// base, or null unless a live block starts there.
  void* note_free(const void* pointer) noexcept;
  /// Before another stream or process gets to use these bytes. Throws unless they are in a live block.
  void note_loan(const void* pointer, std::size_t bytes);

  /// The start of the live block that has `pointer`, or null.
  [[nodiscard]] const void* live_block_around(const void* pointer) const;
  /// Whether it has a block, live or not, that has `pointer` or whose guards do.
  [[nodiscard]] bool spans(const void* pointer) const;
  /// Makes the keeper's figures those of the program's own requests.
  void amend(pool_statistics& figures) const;
  void amend(pool_snapshot& snapshot) const;
  void reset_peak();

  /// Waits for the devices, and verifies every block. Gives the first faults since the last such call.
  std::vector<memory_fault> examine();

  /// As they would be reported if they were leaks.
  [[nodiscard]] std::vector<memory_fault> live_blocks() const;

  /// Gives the keeper what is in quarantine.
  void give_way(give_way_depth depth) noexcept;

  /// Verifies all blocks, and then touches none of them until `resume`, which writes their guards anew.
  void suspend();
  void resume() noexcept;

  /// For a keeper that nobody can use any more: reports the leaks, and empties the quarantine.
  void end() noexcept;
  /// Reports what has been found since, and says whether all its launches have ended.
  bool has_ended(waiting for_launches) noexcept;

 private:
  const std::unique_ptr<checker_state> state_;
};

/// From now on, a loose free's block may be in use on another stream.
void expect_other_streams() noexcept;

/// Whether any checker has a block around it whose free has not begun.
bool awaits_its_free(const void* pointer) noexcept;

/// `is_expected` picks the faults that are a framework's own, and so get no report.
void set_expected_faults(bool (*is_expected)(const memory_fault& fault)) noexcept;

}  // namespace detail
CUPOOL_END_NAMESPACE
