// Free blocks by size: two-level segregated fit, with every operation in constant time.
#pragma once

#include <array>
#include <cupool/detail/base/compiler.hpp>
#include <cupool/detail/heap/block.hpp>

CUPOOL_BEGIN_NAMESPACE
namespace detail {

class free_index {
 public:
  /// A block of at least `size` from the lowest bin that is sure to have one.
  [[nodiscard]] CUPOOL_INLINE block* find(std::size_t size) const noexcept {
    // The request's own bin also holds smaller blocks, but its newest is often the very size again.
    const unsigned bin = bin_of(size);
    block* const newest = bins_[bin];
    if (newest != nullptr && newest->size >= size) return newest;

    block* const larger = first_above(bin);
    return CUPOOL_LIKELY(larger != nullptr) ? larger : find_in_bin(newest, size, SIZE_MAX);
  }

  /// The smallest block of at least `size`, and the lowest of those. The order of earlier frees has no say,
  /// so a program that repeats itself gets the same places again.
  [[nodiscard]] CUPOOL_INLINE block* find_tightest(std::size_t size) const noexcept {
    const unsigned bin = bin_of(size);
    block* const found = tightest_in_bin(bins_[bin], size);
    return found != nullptr ? found : tightest_in_bin(first_above(bin), size);
  }

  /// Visits every block of at least `size`, roughly from the smallest up, until `visit` returns true.
  template <class Visit>
  void search(std::size_t size, Visit visit) const {
    const unsigned bin = bin_of(size);
    for (block* first = bins_[bin] != nullptr ? bins_[bin] : first_above(bin); first != nullptr;
         first = first_above(first->bin)) {
      for (block* item = first; item != nullptr; item = item->next) {
        if (item->size >= size && visit(*item)) return;
      }
    }
  }

  /// A block of just `size`.
  [[nodiscard]] CUPOOL_INLINE block* find_exact(std::size_t size) const noexcept {
    return find_in_bin(bins_[bin_of(size)], size, size);
  }

  CUPOOL_INLINE void insert(block& item) noexcept {
    const unsigned bin = bin_of(item.size);
    CUPOOL_ASSERT(item.size != 0 && bin < bin_count);
    item.bin = static_cast<std::uint16_t>(bin);
    item.next = bins_[bin];
    item.link_here = &bins_[bin];
    or_dummy(item.next).link_here = &item.next;
    bins_[bin] = &item;
    filled_bins_[bin / 64] |= std::uint64_t{1} << bin % 64;
    filled_words_ |= std::uint64_t{1} << bin / 64;
  }

  CUPOOL_INLINE void remove(block& item) noexcept {
    CUPOOL_ASSERT(item.state == block::status::free && *item.link_here == &item);
    const unsigned bin = item.bin;
    *item.link_here = item.next;
    or_dummy(item.next).link_here = item.link_here;
    filled_bins_[bin / 64] &= ~(std::uint64_t{bins_[bin] == nullptr} << bin % 64);
    filled_words_ &= ~(std::uint64_t{filled_bins_[bin / 64] == 0} << bin / 64);
  }

  /// Walks every bin, and returns the number of blocks. Throws `std::logic_error` if a rule is broken.
  [[nodiscard]] std::size_t validate() const;

 private:
  /// Each doubling of size has 32 bins, so the blocks of a bin differ by at most 3%.
  static constexpr unsigned precision = 5;
  /// Whole words of bits, for every size up to several times `largest_request`.
  static constexpr unsigned bin_count = 19 * 64;
  /// How many blocks of a bin are tried before the heap has to grow.
  static constexpr int longest_search = 32;

  static unsigned lowest_bit(std::uint64_t bits) noexcept {
    return static_cast<unsigned>(__builtin_ctzll(bits));
  }

  static constexpr unsigned bin_of(std::size_t size) noexcept {
    const std::size_t granules = size / granule;
    const auto shift = static_cast<unsigned>(63 - __builtin_clzll(granules | 1U << precision)) - precision;
    return (shift << precision) + static_cast<unsigned>(granules >> shift);
  }

  /// The newest block of the lowest higher bin that has any.
  [[nodiscard]] CUPOOL_INLINE block* first_above(unsigned bin) const noexcept {
    ++bin;
    unsigned word = bin / 64;
    std::uint64_t candidates = filled_bins_[word] & (~std::uint64_t{0} << bin % 64);
    if (candidates == 0) {
      const std::uint64_t words = filled_words_ & (~std::uint64_t{1} << word);
      if (words == 0) return nullptr;
      word = lowest_bit(words);
      candidates = filled_bins_[word];
    }
    return bins_[word * 64 + lowest_bit(candidates)];
  }

  static block* tightest_in_bin(block* item, std::size_t size) noexcept {
    block* best = nullptr;
    for (int left = longest_search; item != nullptr && left > 0; item = item->next, --left) {
      const bool better = best == nullptr || item->size < best->size ||
                          (item->size == best->size && item->address < best->address);
      if (item->size >= size && better) best = item;
    }
    return best;
  }

  static block* find_in_bin(block* item, std::size_t least, std::size_t most) noexcept {
    for (int left = longest_search; item != nullptr && left > 0; item = item->next, --left) {
      if (item->size >= least && item->size <= most) return item;
    }
    return nullptr;
  }

  /// Whether a bin has a next block cannot be predicted; a select is cheaper than the branch.
  CUPOOL_INLINE block& or_dummy(block* item) noexcept { return *(item != nullptr ? item : &dummy_); }

  std::uint64_t filled_words_ = 0;
  std::array<std::uint64_t, bin_count / 64> filled_bins_{};
  block dummy_;
  std::array<block*, bin_count> bins_{};
};

}  // namespace detail
CUPOOL_END_NAMESPACE
