#include "trace_reader.hpp"

#include <algorithm>
#include <array>
#include <charconv>
#include <map>
#include <unordered_map>
#include <utility>

#include "reader/last_row.hpp"
#include "reader/other_formats.hpp"
#include "reader/scope_tree.hpp"
#include "reader/table.hpp"

namespace cupool::replay {
namespace {

std::string hexadecimal(std::uint64_t value) {
  std::array<char, 16> digits{};
  char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), value, 16).ptr;
  return "0x" + std::string(digits.data(), end);
}

/// Something odd that many rows may share, and that earns one warning.
struct oddity {
  std::uint64_t count = 0;
  std::uint32_t first_line = 0;

  void add(std::uint32_t line) {
    if (count++ == 0) first_line = line;
  }

  void warn(std::vector<std::string>& warnings, const char* what) const {
    if (count == 0) return;
    warnings.push_back(std::string{what} + ": " + std::to_string(count) + ", first on line " +
                       std::to_string(first_line));
  }
};

/// Turns times of day into time since the first row.
class clock {
 public:
  std::int64_t elapsed(std::string_view text, std::uint32_t line) {
    constexpr std::int64_t day = 86'400 * microseconds_per_second;
    const auto time = parse_time(text);
    if (!time) {
      if (!text.empty()) unreadable_.add(line);
      return latest_;
    }
    std::int64_t step = started_ ? *time - previous_ : 0;
    if (step < -day / 2) step += day;
    if (step > day - microseconds_per_second && step < day) step -= day;  // A straggler from before midnight.
    // RMM's threads read the clock before they take the log's lock, so small steps back are normal.
    if (step < -microseconds_per_second) backwards_.add(line);
    started_ = true;
    previous_ = *time;
    if (__builtin_add_overflow(elapsed_, step, &elapsed_)) throw bad_input("the times span too long");
    latest_ = std::max(latest_, elapsed_);
    return latest_;
  }

  void finish(trace& result) const {
    result.timed = latest_ > 0 && unreadable_.count == 0;
    unreadable_.warn(result.warnings, "times not in the form HH:MM:SS.ffffff, so all times are ignored");
    backwards_.warn(result.warnings, "rows earlier than the row above (the replay follows the file's order)");
  }

 private:
  std::int64_t previous_ = 0;
  std::int64_t elapsed_ = 0;
  std::int64_t latest_ = 0;
  bool started_ = false;
  oddity unreadable_;
  oddity backwards_;
};

/// Pairs frees with allocations, and numbers blocks, streams, threads and scopes.
class trace_builder {
 public:
  explicit trace_builder(bool retry_failures) : retry_failures_(retry_failures) {}

  void add(const row& row, std::uint32_t line) {
    if (row.what == action::failure) {
      const std::uint32_t scope = scopes_.number(*row.scope);
      scopes_.count_failure(scope);
      result_.failures.push_back({row.bytes, live_bytes_, result_.events.size(), line, scope});
      if (!retry_failures_ || row.bytes == 0) return;
      allocate(row, line);
      free(row, line);
    } else if (row.pointer == 0) {  // Zero bytes gives null, and null can be freed.
      if (row.what == action::allocate && row.bytes != 0) {
        throw bad_input("a null pointer cannot hold " + std::to_string(row.bytes) +
                        " bytes: if the allocation failed, its Action is \"allocate failure\"");
      }
    } else if (row.what == action::free) {
      free(row, line);
    } else if (row.bytes != 0) {
      allocate(row, line);
    }
  }

  [[nodiscard]] std::size_t events() const { return result_.events.size(); }
  [[nodiscard]] const scope_tree& scopes() const { return scopes_; }

  /// The size of the live block at `pointer`, or 0.
  [[nodiscard]] std::uint64_t live_bytes_at(std::uint64_t pointer) const {
    const auto entry = live_.find(pointer);
    return entry == live_.end() ? 0 : result_.events[entry->second].bytes;
  }

  trace finish() && {
    result_.unmatched_frees = unmatched_.count;
    result_.unfreed_blocks = live_.size();
    result_.unfreed_bytes = live_bytes_;
    result_.scopes = std::move(scopes_).finish();
    unmatched_.warn(result_.warnings, "frees without an allocation, left out");
    resized_.warn(result_.warnings, "frees whose size differs from the allocation's, which was used");
    clock_.finish(result_);
    return std::move(result_);
  }

 private:
  void allocate(const row& row, std::uint32_t line) {
    const auto [entry, fresh] = live_.try_emplace(row.pointer, result_.events.size());
    if (!fresh) {
      throw bad_input(
          hexadecimal(row.pointer) + " is allocated again, but its allocation on line " +
          std::to_string(result_.origins[entry->second].line) +
          " was not freed: rows are missing, repeated or reordered, or come from several processes");
    }
    if (__builtin_add_overflow(live_bytes_, row.bytes, &live_bytes_)) {
      throw bad_input("the live blocks add up to more than 2^64 bytes");
    }
    if (live_bytes_ > result_.live_peak) {
      result_.live_peak = live_bytes_;
      result_.peak_event = result_.events.size();
    }
    if (free_slots_.empty()) free_slots_.push_back(static_cast<std::uint32_t>(result_.slots++));
    const std::uint32_t scope = scopes_.number(*row.scope);
    scopes_.count_allocation(scope, row.bytes);
    append(row, line, {row.bytes, free_slots_.back(), 0, false}, scope);
    free_slots_.pop_back();
    ++result_.allocations;
  }

  void free(const row& row, std::uint32_t line) {
    const auto entry = live_.find(row.pointer);
    if (entry == live_.end()) {
      if (row.bytes != 0) unmatched_.add(line);
      return;
    }
    const event allocation = result_.events[entry->second];
    const std::uint32_t scope = result_.scope_of(entry->second);
    scopes_.count_free(scope, allocation.bytes);
    live_.erase(entry);
    if (row.bytes != allocation.bytes) resized_.add(line);
    live_bytes_ -= allocation.bytes;
    free_slots_.push_back(allocation.slot);
    append(row, line, {allocation.bytes, allocation.slot, 0, true}, scope);
  }

  void append(const row& row, std::uint32_t line, event next, std::uint32_t scope) {
    if (scope != no_scope) {
      result_.event_scopes.resize(result_.events.size(), no_scope);
      result_.event_scopes.push_back(scope);
    }
    const std::uint32_t thread = thread_number(row.thread);
    next.stream = stream_number(row.stream, thread) & 0x7fffffffU;
    result_.events.push_back(next);
    result_.origins.push_back({clock_.elapsed(row.time, line), line, thread});
  }

  std::uint32_t thread_number(std::string_view name) {
    if (!result_.origins.empty() && result_.threads[result_.origins.back().thread] == name) {
      return result_.origins.back().thread;
    }
    const auto [entry, fresh] =
        threads_.try_emplace(std::string{name}, static_cast<std::uint32_t>(threads_.size()));
    if (fresh) result_.threads.emplace_back(name);
    return entry->second;
  }

  std::uint32_t stream_number(std::uint64_t handle, std::uint32_t thread) {
    if (handle == 0) handle = legacy_stream;
    const auto [entry, fresh] = streams_.try_emplace({handle, handle == per_thread_stream ? thread : 0},
                                                     static_cast<std::uint32_t>(streams_.size()));
    if (fresh) result_.streams.push_back(describe(handle, result_.threads[thread]));
    return entry->second;
  }

  static stream_info describe(std::uint64_t handle, const std::string& thread) {
    if (handle == legacy_stream) return {stream_kind::legacy, "default"};
    if (handle == per_thread_stream) return {stream_kind::per_thread, "default of thread " + thread};
    if (handle == no_stream) return {stream_kind::synchronous, "synchronous"};
    return {stream_kind::created, hexadecimal(handle)};
  }

  bool retry_failures_;
  trace result_;
  std::unordered_map<std::uint64_t, std::size_t> live_;  // From a pointer to the event that allocated it.
  std::unordered_map<std::string, std::uint32_t> threads_;
  std::map<std::pair<std::uint64_t, std::uint32_t>, std::uint32_t> streams_;
  std::vector<std::uint32_t> free_slots_;
  std::uint64_t live_bytes_ = 0;
  scope_tree scopes_;
  clock clock_;
  oddity unmatched_;
  oddity resized_;
};

std::string last_row_warning(column last, std::string_view text, std::uint32_t line, verdict found) {
  return "line " + std::to_string(line) + " has no line ending, and its " + column_titles[last] + " " +
         cite(text) +
         (found == verdict::cut ? " looks cut short, so the row is left out"
                                : " may be cut short; it counts as written") +
         ". If it is whole, end it with a newline";
}

trace read_rows(byte_source& bytes, line_source& lines, table& rows, const read_options& options) {
  constexpr std::uint32_t rows_between_reports = 1U << 16U;
  trace_builder builder{options.retry_failures};
  last_row_judge judge;
  verdict last_row = verdict::whole;
  std::string doubt;
  const auto take_verdict = [&](verdict found, column last, std::string_view text) {
    last_row = found == verdict::doubtful && bytes.damaged() ? verdict::cut : found;
    if (last_row != verdict::whole) doubt = last_row_warning(last, text, lines.number(), last_row);
  };
  for (std::uint32_t count = 1; const auto row = rows.next(); ++count) {
    if (row->open_ended) {
      take_verdict(judge.judge(*row, builder.live_bytes_at(row->pointer)), row->last_column, row->last_text);
    }
    if (row->scope_open_ended && last_row == verdict::whole) {
      take_verdict(last_row_judge::judge_scope(*row, builder.scopes()), scope_column, row->scope->text());
    }
    if (last_row == verdict::cut) break;
    judge.learn(*row);
    builder.add(*row, lines.number());
    if (count % rows_between_reports == 0 && options.progress) {
      options.progress(builder.events(), bytes.part_read());
    }
  }
  trace result = std::move(builder).finish();
  result.title = rows.title();
  result.cut_short = rows.cut_short() || last_row == verdict::cut || bytes.damaged();
  const std::string last = std::to_string(lines.number());
  if (bytes.damaged()) {
    result.warnings.push_back("the compressed data is cut short or damaged: it ends on line " + last);
  } else if (rows.cut_short()) {
    result.warnings.push_back("the trace is cut short: line " + last +
                              " is not a whole row, and is left out");
  } else if (!doubt.empty()) {
    result.warnings.push_back(doubt);
  }
  if (!rows.has_streams()) result.warnings.emplace_back("no Stream column: all rows use the default stream");
  return result;
}

}  // namespace

trace read_trace(const std::string& path, const read_options& options) {
  std::string place = path == "-" ? "standard input" : path;
  try {
    byte_source bytes{path};
    line_source lines{bytes};
    std::optional<std::string> advice = advice_on_format(lines.start());
    try {
      table rows{lines};
      advice.reset();  // It was only a title.
      return read_rows(bytes, lines, rows, options);
    } catch (const bad_input&) {
      if (advice) throw bad_input(*advice);
      if (lines.number() <= 1 && bytes.damaged())
        throw bad_input("its compressed data is cut short or damaged");
      if (lines.number() != 0) place += ":" + std::to_string(lines.number());
      throw;
    }
  } catch (const bad_input& error) {
    throw trace_error(place + ": " + error.what());
  }
}

}  // namespace cupool::replay
