// Tells a last row that only lacks its line ending from one that was cut inside its last field.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include "reader/row.hpp"
#include "reader/scope_tree.hpp"

namespace cupool::replay {

enum class verdict : std::uint8_t { whole, doubtful, cut };

/// The start of a value is often a valid value too, so the evidence is what the same column held above.
class last_row_judge {
 public:
  /// Takes each row above the last.
  void learn(const row& row) {
    if (row.last_column != column_) *this = {};  // Joined files may order their columns differently.
    column_ = row.last_column;
    const std::string_view text = row.last_text;
    if (column_ == time_column || (column_ == pointer_column && row.pointer != 0)) {
      shortest_ = std::min(shortest_.value_or(text.size()), text.size());
    } else if ((column_ == thread_column || column_ == stream_column) && previous_ != text) {
      names_.insert(previous_.emplace(text));
      if (column_ == thread_column || is_handle(row.stream)) longest_ = std::max(longest_, text.size());
    }
  }

  /// `live_bytes` is the size of the live block at the row's pointer, or 0.
  [[nodiscard]] verdict judge(const row& row, std::uint64_t live_bytes) const {
    switch (row.last_column) {
      case thread_column:
        return judge_thread(row.last_text);
      case time_column:
        return judge_length(row.last_text);
      case action_column:  // "allocate" begins "allocate failure", whose pointer is null.
        return cut_if(row.what == action::allocate && row.pointer == 0 && row.bytes != 0);
      case pointer_column:
        if (row.what == action::failure || (row.what == action::free && live_bytes != 0))
          return verdict::whole;
        if (row.pointer == 0 || live_bytes != 0) return cut_if(row.bytes != 0);
        return judge_length(row.last_text);
      case size_column:
        if (row.what == action::free) return cut_if(row.bytes < live_bytes);
        return verdict::doubtful;
      default:
        return judge_stream(row.last_text, row.stream);
    }
  }

  /// For a row whose Scope is open-ended. `above` has the scopes of the other rows.
  [[nodiscard]] static verdict judge_scope(const row& row, const scope_tree& above) {
    if (row.what == action::free) return verdict::whole;
    const scope_field& path = *row.scope;
    if (path.depth() == 0) return above.empty() ? verdict::whole : verdict::doubtful;
    // What looks like the closing quote may be the first half of a doubled one.
    const auto [known, begins_another] = above.compare(path, path.quoted() ? "\"" : "");
    if (begins_another) return known ? verdict::doubtful : verdict::cut;
    return known && path.quoted() ? verdict::whole : verdict::doubtful;
  }

 private:
  static verdict cut_if(bool cut) { return cut ? verdict::cut : verdict::whole; }
  static bool is_handle(std::uint64_t stream) { return stream > per_thread_stream && stream != no_stream; }

  [[nodiscard]] verdict judge_length(std::string_view text) const {
    return shortest_ ? cut_if(text.size() < *shortest_) : verdict::doubtful;
  }

  /// Nothing if `text` neither is nor begins a name from above.
  [[nodiscard]] std::optional<verdict> judge_name(std::string_view text) const {
    const auto next = names_.upper_bound(text);
    const bool begins_another = next != names_.end() && next->compare(0, text.size(), text) == 0;
    if (names_.count(text) != 0) return begins_another ? verdict::doubtful : verdict::whole;
    if (begins_another) return verdict::cut;
    return std::nullopt;
  }

  [[nodiscard]] verdict judge_thread(std::string_view text) const {
    return judge_name(text).value_or(names_.empty() ? verdict::doubtful : cut_if(text.size() < longest_));
  }

  [[nodiscard]] verdict judge_stream(std::string_view text, std::uint64_t stream) const {
    // A handle is a host address, and those have at most twelve hexadecimal digits.
    constexpr std::uint64_t least_with_all_digits = 0x1000'0000'0000;
    if (const auto known = judge_name(text)) return *known;
    if (stream == no_stream || (stream == 0 && text != "0")) return verdict::whole;
    if (!is_handle(stream)) return verdict::doubtful;
    if (stream >= least_with_all_digits)
      return cut_if((stream & (stream + 1)) == 0);  // The start of `no_stream`.
    return cut_if(longest_ == 0 || text.size() < longest_);
  }

  column column_ = column_count;
  std::set<std::string, std::less<>> names_;  ///< Of threads or streams.
  std::optional<std::string> previous_;       ///< Spares most rows a look-up.
  std::size_t longest_ = 0;                   ///< Of the threads or handles.
  std::optional<std::size_t> shortest_;       ///< Of the times or pointers.
};

}  // namespace cupool::replay
