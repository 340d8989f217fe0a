// A last row with no line ending is either whole or what a crash left of one.
#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <string>
#include <vector>

#include "replay/scratch_folder.hpp"
#include "trace_reader.hpp"

namespace {

using Catch::Matchers::ContainsSubstring;
using cupool::replay::trace;
using cells = std::vector<std::string>;

trace trace_of(const std::string& text) {
  cupool::test::scratch_folder folder;
  return cupool::replay::read_trace(folder.write("t.csv", text));
}

std::size_t rows_in(const trace& trace) { return trace.events.size() + trace.failures.size(); }

/// `row` with column `last` moved to the end.
std::string line_of(cells row, int last, const std::string& quote) {
  std::rotate(row.begin() + last, row.begin() + last + 1, row.end());
  std::string line;
  for (const std::string& cell : row) line.append(line.empty() ? "" : ",").append(quote + cell).append(quote);
  return line;
}

}  // namespace

TEST_CASE("a last row cut inside any field is left out, and a whole one counts, whichever column is last") {
  const int last = GENERATE(0, 1, 2, 3, 4, 5);
  const std::string quote = GENERATE("", "\"");
  const cells last_row =
      GENERATE(cells{"4711", "10:00:02.000000", "free", "0x7f3a00200000", "1048576", "0x55e0c2a41b30"},
               cells{"4712", "10:00:02.000000", "allocate", "0x7f3a00400000", "4096", "0x55e0c2a49990"},
               cells{"5000", "10:00:02.000000", "allocate", "0x7f3a00400000", "4096", "0x7f1100000c80"},
               cells{"4711", "10:00:02.000000", "allocate", "0x7f3a00400000", "4096", "0xffffffffffffffff"},
               cells{"4711", "10:00:02.000000", "allocate failure", "(nil)", "8589934592", "0x0"});
  std::string above;
  for (const cells& row :
       {cells{"Thread", "Time", "Action", "Pointer", "Size", "Stream"},
        cells{"4711", "10:00:00.000000", "allocate", "0x7f3a00000000", "512", "0x0"},
        cells{"4711", "10:00:01.000000", "allocate", "0x7f3a00200000", "1048576", "0x55e0c2a41b30"}}) {
    above += line_of(row, last, quote) + "\n";
  }
  const std::string line = line_of(last_row, last, quote);
  const bool size_unknowable = last == 4 && quote.empty() && last_row[2] != "free";
  const bool pointer_unused = last == 3 && last_row[2] == "allocate failure";

  for (std::size_t length = 1; length <= line.size(); ++length) {
    INFO(above << line.substr(0, length));
    const trace read = trace_of(above + line.substr(0, length));
    const std::size_t last_field = line.rfind(',') + 1;
    if (size_unknowable && length > last_field) {
      CHECK(rows_in(read) == 3);
      CHECK_THAT(read.warnings.at(0), ContainsSubstring("Size") && ContainsSubstring("may be cut short"));
    } else if (length == line.size() ||
               (pointer_unused && (quote.empty() ? length >= last_field : length == last_field))) {
      CHECK((rows_in(read) == 3 && !read.cut_short && read.warnings.empty()));
    } else {
      CHECK((rows_in(read) == 2 && read.streams.size() == 2 && read.threads.size() == 1));
      CHECK((read.cut_short && read.timed && read.warnings.size() == 1));
      CHECK_THAT(read.warnings.at(0), ContainsSubstring("line 4") && ContainsSubstring("left out"));
    }
  }
}

TEST_CASE("a last Stream that could be whole or cut gets a warning that says what became of its row") {
  const auto [above, stream, rows, streams, warning] =
      GENERATE(table<cells, std::string, std::size_t, std::size_t, std::string>({
          {{"0", "0x55e0c2a41b30"}, "0", 3, 2, "Stream \"0\" may be cut short; it counts as written"},
          {{"0x1", "0x10040"}, "0x1", 3, 2, "Stream \"0x1\" may be cut short; it counts as written"},
          {{"0x55e0c2a41b30"}, "0x2", 2, 2, "Stream \"0x2\" may be cut short; it counts as written"},
          {{"0x0"}, "0x55e0", 1, 1, "left out. If it is whole, end it with a newline"},
          {{"0x0"}, "0x55e0c2a41b30", 2, 2, ""},
          {{"0x10040"}, "0x10060", 2, 2, ""},
          {{"0x10040"}, "0x0", 2, 2, ""},
          {{"0x1"}, "0x1", 2, 1, ""},
      }));
  std::string text = "Action,Pointer,Size,Stream\n";
  for (std::size_t i = 0; i < above.size(); ++i) {
    text += "allocate," + std::to_string(i + 1) + ",8," + above[i] + "\n";
  }
  INFO(text << stream);
  const trace read = trace_of(text + "allocate,9,8," + stream);
  CHECK(rows_in(read) == rows);
  CHECK(read.streams.size() == streams);
  REQUIRE(read.warnings.size() == (warning.empty() ? 0 : 1));
  if (!warning.empty()) CHECK_THAT(read.warnings[0], ContainsSubstring(warning));
}

TEST_CASE("a cut in an added column loses nothing, and one before it is still noticed") {
  const std::string above = "Action,Pointer,Size,Stream,Note\nallocate,0x1,8,0x55e0,first\n";
  CHECK(rows_in(trace_of(above + "free,0x1,8,0x55e0,sec")) == 2);
  CHECK(rows_in(trace_of(above + "free,0x1,8,0x55")) == 1);
}
