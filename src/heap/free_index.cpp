// Checking an index of free blocks.

#include <cupool/detail/heap/free_index.hpp>

#include "../base/require.hpp"

CUPOOL_BEGIN_NAMESPACE
namespace detail {

std::size_t free_index::validate() const {
  std::size_t count = 0;
  for (unsigned bin = 0; bin < bin_count; ++bin) {
    require_rule((filled_bins_[bin / 64] >> bin % 64 & 1) == (bins_[bin] != nullptr) &&
                     (filled_words_ >> bin / 64 & 1) == (filled_bins_[bin / 64] != 0),
                 "the bitmaps show the bins that have blocks");
    for (block* const* link = &bins_[bin]; *link != nullptr; link = &(*link)->next, ++count) {
      const block& item = **link;
      require_rule(item.state == block::status::free && item.link_here == link,
                   "a bin is a list of free blocks");
      require_rule(item.bin == bin && bin_of(item.size) == bin, "a free block is in its bin");
    }
  }
  return count;
}

}  // namespace detail
CUPOOL_END_NAMESPACE
