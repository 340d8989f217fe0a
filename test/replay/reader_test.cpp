#include <algorithm>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <cctype>
#include <random>
#include <string>
#include <vector>

#include "replay/scratch_folder.hpp"
#include "sampling.hpp"
#include "trace_reader.hpp"

namespace {

using Catch::Matchers::ContainsSubstring;
using namespace cupool::replay;
using namespace std::string_literals;

const std::string header = "Thread,Time,Action,Pointer,Size,Stream\n";
const std::string rows =
    "71,10:00:00.000000,allocate,0x7f00a000,1000,0x0\n"
    "72,10:00:00.000250,allocate,0x7f00b000,2097152,0x55e0\n"
    "71,10:00:00.500000,allocate failure,(nil),8589934592,0x0\n"
    "71,10:00:01.000000,free,0x7f00a000,1000,0x55e0\n"
    "72,10:00:02.000000,allocate,0x7f00a000,64,0x55e0\n";
const std::string clean = header + rows;

trace read_text(const std::string& text, const read_options& options = {}) {
  cupool::test::scratch_folder folder;
  return read_trace(folder.write("t.csv", text), options);
}

/// All that a replay depends on. Line numbers are left out.
std::string meaning(const trace& trace) {
  std::string text;
  for (std::size_t i = 0; i < trace.events.size(); ++i) {
    const event& step = trace.events[i];
    text += (step.is_free ? "-" : "+") + std::to_string(step.bytes) + " #" + std::to_string(step.slot) +
            " on " + trace.streams.at(step.stream).name + " by " + trace.threads.at(trace.origins[i].thread) +
            " at " + std::to_string(trace.origins[i].microseconds) + "\n";
  }
  for (const failure& each : trace.failures) text += "failed " + std::to_string(each.bytes) + "\n";
  for (const std::string& warning : trace.warnings) text += warning + "\n";
  return text;
}

std::string replaced(std::string text, const std::string& from, const std::string& to) {
  for (auto at = text.find(from); at != std::string::npos; at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return text;
}

std::string upper_case(std::string text) {
  for (char& c : text) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return text;
}

std::string all_quoted(const std::string& text) {
  const std::string result = '"' + replaced(replaced(text, ",", "\",\""), "\n", "\"\n\"");
  return result.substr(0, result.size() - 1);
}

std::string first_column_last(const std::string& text) {
  std::string result;
  for (std::size_t at = 0; at < text.size(); at = text.find('\n', at) + 1) {
    const std::size_t comma = text.find(',', at);
    result +=
        text.substr(comma + 1, text.find('\n', at) - comma - 1) + "," + text.substr(at, comma - at) + "\n";
  }
  return result;
}

std::string utf16(const std::string& text, bool little_endian) {
  std::string result = little_endian ? "\xFF\xFE" : "\xFE\xFF";
  for (const char c : text) result += little_endian ? std::string{c, '\0'} : std::string{'\0', c};
  return result;
}

}  // namespace

TEST_CASE("a trace gives its events, failures, peak and leftovers") {
  const trace trace = read_text(clean);
  CHECK(meaning(trace) ==
        "+1000 #0 on default by 71 at 0\n"
        "+2097152 #1 on 0x55e0 by 72 at 250\n"
        "-1000 #0 on 0x55e0 by 71 at 1000000\n"
        "+64 #0 on 0x55e0 by 72 at 2000000\n"
        "failed 8589934592\n");
  CHECK(trace.live_peak == 2098152);
  CHECK(trace.peak_event == 1);
  CHECK(trace.slots == 2);
  CHECK(trace.unfreed_blocks == 2);
  CHECK(trace.unfreed_bytes == 2097216);
  CHECK(trace.failures.at(0).line == 4);
  CHECK(trace.failures.at(0).live_bytes == 2098152);
}

TEST_CASE("a log that RMM wrote is read whole, with its failure and its empty block") {
  const trace trace = read_trace(CUPOOL_SOURCE_DIR "/test/replay/rmm-26.10.csv");
  CHECK(trace.events.size() == 7);
  CHECK(trace.live_peak == 1048576 + 1000 + 3145728);
  CHECK(trace.failures.at(0).bytes == 8589934592);
  CHECK(trace.unfreed_bytes == 4096);
  CHECK(trace.streams.size() == 3);
  CHECK(trace.timed);
  CHECK(trace.warnings.empty());
}

TEST_CASE("what editors and spreadsheets do to a trace does not change it") {
  const auto [change, text] = GENERATE(table<std::string, std::string>({
      {"CRLF", replaced(clean, "\n", "\r\n")},
      {"CR", replaced(clean, "\n", "\r")},
      {"no last line ending", clean.substr(0, clean.size() - 1)},
      {"byte-order mark", "\xEF\xBB\xBF" + clean},
      {"UTF-16, little endian", utf16(clean, true)},
      {"UTF-16, big endian", utf16(clean, false)},
      {"blank rows", "\n" + replaced(clean, "\n", "\n\n  \n,,,,,\n")},
      {"quotes", all_quoted(clean)},
      {"semicolons and decimal commas", "sep=;\n" + replaced(replaced(clean, ",", ";"), ".", ",")},
      {"tabs", replaced(clean, ",", "\t")},
      {"bars", replaced(clean, ",", " | ")},
      {"blanks", replaced(replaced(clean, "allocate failure", "\"allocate failure\""), ",", "  ")},
      {"padding", replaced(clean, ",", " ,\xC2\xA0")},
      {"upper case", upper_case(clean)},
      {"column order", first_column_last(clean)},
      {"title", "Size and time of each action, run 7,,,\n\n" + clean},
      {"comments", header + "# don't \"trust\n" + rows + "# the end\n"},
      {"repeated header", replaced(clean, "72,10:00:02", header + "72,10:00:02")},
      {"added column", "Note," + header + "\"a, \"\"b\"\"\nc\"," + replaced(rows, "\n7", "\n,7")},
      {"trailing separators", replaced(clean, "\n", ",\n")},
      {"grouped digits", replaced(clean, "2097152", "\"2,097,152\"")},
      {"decimals", replaced(clean, ",64,", ",64.00,")},
      {"addresses without 0x", replaced(clean, "0x", "")},
      {"most at once",
       "\xEF\xBB\xBFJob\r\n" +
           replaced(replaced(all_quoted(upper_case(first_column_last(clean))), ",", ";"), "\n", "\r\n\r\n")},
  }));
  INFO(change);
  CHECK(meaning(read_text(text)) == meaning(read_text(clean)));
}

TEST_CASE("UTF-16 keeps its characters, wherever the reader's blocks end") {
  const std::u16string row = u"\u00e9\U0001F600,,allocate,0x1,8,0\n\u00e9\U0001F600,,free,0x1,8,0 \n";
  std::u16string text = u"\uFEFF" + std::u16string(header.begin(), header.end());
  for (int i = 0; i < 35'000; ++i) text += row;  // An odd length, so that a block ends at each offset.
  text += u'\xD800' + row.substr(0, row.find(u'\n') + 1);
  REQUIRE(row.size() % 2 == 1);
  const trace trace = read_text({reinterpret_cast<const char*>(text.data()), text.size() * sizeof(char16_t)});
  CHECK(trace.events.size() == 70'001);
  CHECK(trace.threads == std::vector{"\u00e9\U0001F600"s, "?\u00e9\U0001F600"s});
}

TEST_CASE("what is ambiguous is refused with its line and cause") {
  const auto [row, cause] = GENERATE(table<std::string, std::string>({
      {"1,10:00:03,grow,0x1,8,0x0", "Action is \"grow\""},
      {"1,10:00:03,allocate,here,8,0x0", "Pointer is \"here\""},
      {"1,10:00:03,allocate,0x1,8,main", "Stream is \"main\""},
      {"1,10:00:03,allocate,0x1,-8,0x0", "Size is \"-8\""},
      {"1,10:00:03,allocate,0x1,,0x0", "Size is \"\""},
      {"1,10:00:03,allocate,0x1,1.000,0x0", "could mean 1 or 1000 bytes"},
      {"1,10:00:03,allocate,0x1,1.5E+09,0x0", "may have been rounded"},
      {"1,10:00:03,allocate,0x1,18446744073709551616,0x0", "expected a whole number"},
      {"1,10:00:03,allocate,0x1,18446744073709551615,0x0", "more than 2^64 bytes"},
      {"1,10:00:03,allocate,0x1,4,096,0x0", "the header has 6 fields, and this row has 7"},
      {"1,10:00:03,allocate,0x1,8", "the header has 6 fields, and this row has 5"},
      {"1,10:00:03,allocate,(nil),8,0x0", "a null pointer cannot hold 8 bytes"},
      {"1,10:00:03,allocate,0x7f00b000,8,0x0", "its allocation on line 3 was not freed"},
      {"1,10:00:03,\"allocate,0x1,8,0x0", "a quote on line 7 is never closed"},
      {"1,10:00:03,\033[2J,0x1,8,0x0", "Action is \"?[2J\""},
      {"1,10:00:03,al\0locate,0x1,8,0x0"s, "zero byte"},
      {"Thread,Time,Action,Pointer,Size,Size", "two \"Size\" columns"},
  }));
  CHECK_THROWS_WITH(read_text(clean + row + "\n"),
                    ContainsSubstring("t.csv:7: ") && ContainsSubstring(cause));
}

TEST_CASE("a file that is no trace is refused with the reason") {
  CHECK_THROWS_WITH(read_text(""), ContainsSubstring("it is empty"));
  CHECK_THROWS_WITH(read_text(rows), ContainsSubstring("no header"));
  CHECK_THROWS_WITH(read_text("Thread,Time,Action,Pointer,Stream\n"),
                    ContainsSubstring("no \"size\" column"));
  CHECK_THROWS_WITH(read_text("\177ELF\0\0"s), ContainsSubstring("not a text file"));
  const cupool::test::scratch_folder folder;
  CHECK_THROWS_WITH(read_trace(folder.path("absent")), ContainsSubstring("absent: cannot open it"));
  CHECK_THROWS_WITH(read_trace(folder.path()), ContainsSubstring("cannot read it"));
}

TEST_CASE("a snapshot or a profiler's JSON is named, with what to do") {
  const auto [text, format, advice] = GENERATE(table<std::string, std::string, std::string>({
      {"\x80\x04\x95\0\0\1segments"s, "memory snapshot", "cupool convert SNAPSHOT"},
      {"\x80\x02}q\n\0"s, "memory snapshot", "cupool convert SNAPSHOT"},
      {"\n{\n  \"schemaVersion\": 1,\n" + std::string(2000, '\n'), "profiler's JSON", "cupool run --trace"},
      {R"([{"ph": "X", "name": ")" + std::string(9000, 'x'), "profiler's JSON", "cupool run --trace"},
      {R"({"version": 1})", "this is JSON", "cupool run --trace"},
  }));
  CHECK_THROWS_WITH(read_text(text), ContainsSubstring("t.csv: this is") && ContainsSubstring(format) &&
                                         ContainsSubstring(advice));
}

TEST_CASE("a title that looks like JSON hides neither the trace nor its faults") {
  const std::string title = "{\"run\": 7}\n";
  CHECK(read_text(title + clean).events.size() == read_text(clean).events.size());
  CHECK_THROWS_WITH(read_text(title + clean + "1,10:00:03,grow,0x1,8,0x0\n"), ContainsSubstring("Action is"));
}

TEST_CASE("deallocate is another word for free") {
  const trace trace = read_text("Action,Pointer,Size\nallocate,0x1,8\nDeallocate,0x1,8\nallocate,0x1,4\n");
  CHECK(trace.events.size() == 3);
  CHECK(trace.live_peak == 8);
}

TEST_CASE("a line may hold 4096 bytes and no more") {
  const std::string longest = "#" + std::string(max_line_bytes - 1, 'x');
  CHECK(read_text(clean + longest + "\r\n").events.size() == 4);
  CHECK_THROWS_WITH(read_text(clean + longest + "x\n"),
                    ContainsSubstring(":7: the line is longer than 4096"));
}

TEST_CASE("a trace cut at any byte opens with the rows before the cut") {
  const std::string ending = GENERATE(""s, std::string(5000, '\0'));
  const trace whole = read_text(clean);
  for (std::size_t length = header.size(); length < clean.size(); ++length) {
    const std::string text = clean.substr(0, length);
    INFO(text);
    const trace cut = read_text(text + ending);
    const auto whole_rows = static_cast<std::size_t>(std::count(text.begin(), text.end(), '\n') - 1);
    const bool dropped = cut.events.size() + cut.failures.size() == whole_rows;
    CHECK(cut.events.size() + cut.failures.size() >= whole_rows);
    if (text.back() != '\n') CHECK(cut.cut_short == dropped);
    for (std::size_t i = 0; i < cut.events.size(); ++i) CHECK(cut.events[i].bytes == whole.events[i].bytes);
  }
}

TEST_CASE("frees without an allocation are counted and reported") {
  const trace trace = read_text(clean + "1,10:00:03,free,0x1,8,0x0\n1,10:00:03,free,0x7f00a000,64,0x0\n" +
                                "1,10:00:03,free,0x7f00a000,64,0x0\n1,10:00:03,free,(nil),0,0x0\n");
  CHECK(trace.unmatched_frees == 2);
  CHECK(trace.events.size() == 5);
  CHECK(trace.warnings == std::vector{"frees without an allocation, left out: 2, first on line 7"s});
}

TEST_CASE("a free with the wrong size gets its allocation's, and a warning") {
  const trace trace = read_text(clean + "1,10:00:03,free,0x7f00a000,65,0x0\n");
  CHECK(trace.events.back().bytes == 64);
  CHECK_THAT(trace.warnings.at(0), ContainsSubstring("size differs"));
}

TEST_CASE("a row that begins like a comment is still a row") {
  CHECK(read_text(header + "#N/A,10:00:00,allocate,0x1,8,0x0\n").allocations == 1);
}

TEST_CASE("a failed request can be retried, and then counts towards the peak") {
  const trace trace = read_text(clean, {true, {}});
  CHECK(trace.events.size() == 6);
  CHECK(trace.live_peak == 8589934592 + 2098152);
}

TEST_CASE("default streams are shared or kept apart as CUDA does") {
  const trace trace =
      read_text(header + "1,,allocate,0x1,8,0x0\n2,,allocate,0x2,8,0x1\n" +
                "1,,allocate,0x3,8,0x2\n2,,allocate,0x4,8,0x2\n" + "1,,allocate,0x5,8,0xffffffffffffffff\n");
  std::vector<std::string> names(trace.streams.size());
  std::transform(trace.streams.begin(), trace.streams.end(), names.begin(),
                 [](const auto& s) { return s.name; });
  CHECK(names == std::vector{"default"s, "default of thread 1"s, "default of thread 2"s, "synchronous"s});
  CHECK_FALSE(trace.timed);
}

TEST_CASE("time runs on through midnight, and never backwards") {
  const trace trace =
      read_text(header + "1,23:59:59.900000,allocate,0x1,8,0\n1,00:00:00.100000,allocate,0x2,8,0\n" +
                "2,23:59:59.950000,allocate,0x3,8,0\n1,00:00:00.300000,allocate,0x4,8,0\n");
  CHECK(trace.origins.at(1).microseconds == 200'000);
  CHECK(trace.origins.at(2).microseconds == 200'000);
  CHECK(trace.origins.at(3).microseconds == 400'000);
  CHECK(trace.warnings.empty());
}

TEST_CASE("the shipped traces have the events and peaks that their README states") {
  const auto [name, events, mebibytes] = GENERATE(table<std::string, std::size_t, std::uint64_t>(
      {{"gpt2-train", 35498, 11943}, {"resnet50-train", 16537, 4129}, {"llama-generate", 50423, 3237}}));
  const trace trace = read_trace(CUPOOL_SOURCE_DIR "/benchmarks/traces/" + name + ".csv.xz");
  CHECK(trace.events.size() == events);
  CHECK(trace.live_peak >> 20U == mebibytes);
  CHECK(trace.warnings.empty());
}

TEST_CASE("a compressed trace that is cut short opens with a warning") {
  const std::string packed =
      cupool::test::contents(CUPOOL_SOURCE_DIR "/benchmarks/traces/resnet50-train.csv.xz");
  const trace trace = read_text(packed.substr(0, packed.size() / 2));
  CHECK(trace.cut_short);
  CHECK(trace.events.size() > 5000);
  CHECK_THAT(trace.warnings.at(0), ContainsSubstring("compressed data is cut short"));
}

TEST_CASE("a damaged trace is refused, or gives events that can be replayed") {
  std::mt19937 random{1};
  const std::string noise = ",;\t \"\r\n#.:x0129af\xEF\xFF\0"s;
  cupool::test::scratch_folder folder;
  int opened = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = clean;
    for (auto edits = random() % 4 + 1; edits > 0; --edits) {
      text.replace(random() % text.size(), random() % 3, random() % 3, noise[random() % noise.size()]);
    }
    INFO(text);
    try {
      const trace trace = read_trace(folder.write("t.csv", text));
      std::vector<std::uint64_t> slots(trace.slots);
      for (const event& step : trace.events) {
        REQUIRE(step.stream < trace.streams.size());
        REQUIRE(slots.at(step.slot) == (step.is_free ? step.bytes : 0));
        slots[step.slot] = step.is_free ? 0 : step.bytes;
      }
      ++opened;
    } catch (const trace_error& error) {
      REQUIRE_THAT(error.what(), ContainsSubstring("t.csv:"));
    }
  }
  CHECK(opened > 300);
}

TEST_CASE("the chart's samples are few, and miss no spike") {
  std::string text = header;
  for (int i = 0; i < 20'000; ++i) {
    const std::string size = i % 1999 == 7 ? "1000000" : "8";
    text.append("1,,allocate,0x1,").append(size).append(",0\n1,,free,0x1,").append(size).append(",0\n");
  }
  const trace trace = read_text(text);
  const auto chosen = events_to_sample(trace);
  CHECK(chosen.size() <= 4000);
  for (std::size_t i = 7; i < 20'000; i += 1999)
    CHECK(std::binary_search(chosen.begin(), chosen.end(), 2 * i));
}
