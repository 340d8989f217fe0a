// The Scope column, and the figures that the reader keeps for each scope.
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers_string.hpp>
#include <random>
#include <string>
#include <vector>

#include "replay/scratch_folder.hpp"
#include "trace_reader.hpp"

namespace {

using Catch::Matchers::ContainsSubstring;
using namespace cupool::replay;
using namespace std::string_literals;

const std::string scoped_header = "Thread,Time,Action,Pointer,Size,Stream,Scope\n";
const std::string two_tenants = scoped_header + R"(1,,allocate,0x1,100,0x0,"/a/q1"
1,,allocate,0x2,1000,0x0,
1,,allocate,0x3,20,0x0,"/a"
1,,free,0x1,100,0x0,
1,,allocate,0x1,50,0x0,"/a/q2"
1,,allocate failure,0x0,9000,0x0,"/b/q1"
1,,allocate,0x4,7,0x0,"/a/q1"
1,,free,0x3,20,0x0,
)";

trace read_scoped(const std::string& text, const read_options& options = {}) {
  cupool::test::scratch_folder folder;
  return read_trace(folder.write("t.csv", text), options);
}

std::string allocation_in(const std::string& field) { return "1,,allocate,0x9,8,0x0," + field; }

/// Each name in brackets, from the outermost.
std::string names_of(const trace& trace, std::uint32_t index) {
  std::string text;
  for (; index != no_scope; index = trace.scopes.at(index).parent) {
    text.insert(0, "[" + trace.scopes.at(index).name + "]");
  }
  return text;
}

/// For each scope: live peak, allocations, failures, unfreed blocks and unfreed bytes.
std::vector<std::string> figures_of(const trace& trace) {
  std::vector<std::string> lines;
  for (const scope& each : trace.scopes) {
    std::string line = names_of(trace, static_cast<std::uint32_t>(lines.size()));
    for (const auto figure : std::vector<std::uint64_t>{each.live_peak, each.allocations, each.failures,
                                                        each.unfreed_blocks, each.unfreed_bytes}) {
      line += " " + std::to_string(figure);
    }
    lines.push_back(line);
  }
  return lines;
}

}  // namespace

TEST_CASE("a scope's figures include its descendants, and equal paths are one scope") {
  const trace trace = read_scoped(two_tenants);
  CHECK(figures_of(trace) == std::vector{"[a] 120 4 0 2 57"s, "[a][q1] 100 2 0 1 7"s, "[a][q2] 50 1 0 1 50"s,
                                         "[b] 0 0 1 0 0"s, "[b][q1] 0 0 1 0 0"s});
  CHECK(names_of(trace, trace.failures.at(0).scope) == "[b][q1]");
  CHECK(trace.warnings.empty());
}

TEST_CASE("a free belongs to the scope of its allocation, whatever its own row says") {
  const trace trace = read_scoped(two_tenants + "1,,free,0x2,1000,0x0,\"/c\"\n1,,free,0x4,7,0x0,\"/c\"\n" +
                                  allocation_in("\n"));
  std::string owners;
  for (std::size_t i = 0; i < trace.events.size(); ++i) owners += names_of(trace, trace.scope_of(i)) + ",";
  CHECK(owners == "[a][q1],,[a],[a][q1],[a][q2],[a][q1],[a],,[a][q1],,");
  CHECK(trace.scopes.size() == 5);
}

TEST_CASE("a retried failure counts in its scope") {
  CHECK(figures_of(read_scoped(two_tenants, {true, {}})).at(3) == "[b] 9000 1 1 0 0");
}

TEST_CASE("a trace without scopes keeps nothing for them") {
  const trace trace =
      read_scoped(scoped_header + allocation_in("\n1,,free,0x9,8,0x0,\n") + allocation_in(""));
  CHECK(trace.events.size() == 3);
  CHECK((trace.scopes.empty() && trace.event_scopes.capacity() == 0 && trace.warnings.empty()));
}

TEST_CASE("a name is read back byte for byte") {
  const auto [field, names] = GENERATE(table<std::string, std::string>({
      {R"("/a\/b/c\\/\\x41")", R"([a/b][c\][\x41])"},
      {R"("/a\x3b\x0a\x00\x7f\X1B")", "[a;\n\0\x7f\x1b]"s},
      {R"("/""a"", b/""")", R"(["a", b]["])"},
      {R"(/a""b")", R"([a""b"])"},
      {"\"/ a / \"", "[ a ][ ]"},
      {"/ a / ", "[ a ][ ]"},
      {"\xC2\xA0\"/a,b\xC2\xA0\" ", "[a,b\xC2\xA0]"},
      {"\"/\xFF\xC3\xA9<&...\"", "[\xFF\xC3\xA9<&...]"},
      {"\"\"", ""},
      {"  ", ""},
  }));
  INFO(field);
  const trace trace = read_scoped(scoped_header + allocation_in(field) + "\n");
  CHECK(names_of(trace, trace.scope_of(0)) == names);
}

TEST_CASE("blanks that pad a table are no part of a name") {
  const trace trace = read_scoped(
      "Action   | Pointer | Size | Scope |\n"
      "allocate | 0x1     | 8    | /a    |\n"
      "allocate | 0x2     | 8    | /a/b  |\n");
  CHECK(figures_of(trace) == std::vector{"[a] 16 2 0 2 16"s, "[a][b] 8 1 0 1 8"s});
}

TEST_CASE("a Scope that is not a path is one name, as in a column that a user has added") {
  const std::string name =
      GENERATE("query", "warm up", "/", "/a//b", "/a/", R"(/a\)", R"(/a/\n)", R"(/a\x4)", R"(/a\x4g)");
  const std::string quote = GENERATE("", "\"");
  const trace trace = read_scoped("Action,Pointer,Size,Scope\nallocate,0x1,8," + quote + name + quote + "\n");
  CHECK(figures_of(trace) == std::vector{"[" + name + "] 8 1 0 1 8"});
}

TEST_CASE("a Scope that takes in other fields is refused with its line and cause") {
  const auto [field, cause] = GENERATE(table<std::string, std::string>({
      {"\"/a", "Scope has no closing quote on its line"},
      {"/a,b", "the header has 7 fields, and this row has 8"},
  }));
  CHECK_THROWS_WITH(read_scoped(two_tenants + allocation_in(field) + "\n1,,allocate,0xa,8,0x0,\"/a\"\n"),
                    ContainsSubstring("t.csv:10: ") && ContainsSubstring(cause));
}

TEST_CASE("scopes nest deeply, with the longest names") {
  const std::size_t depth = GENERATE(100U, 2000U);
  std::string name = "/";
  for (int i = 0; i < 200; ++i) name += "\\x01";
  std::string path;
  for (std::size_t i = 0; i < depth; ++i) path += name;
  const trace trace = read_scoped("Action,Pointer,Size,Scope,Note\r\nallocate,0x1,8,\"" + path +
                                  "\",\"two\r\nlines\"\r\nfree,0x1,8,,\r\n");
  REQUIRE(trace.scopes.size() == depth);
  CHECK(trace.scopes.back().name == std::string(200, '\1'));
  CHECK((trace.scopes.front().live_peak == 8 && trace.scopes.front().unfreed_bytes == 0));
}

TEST_CASE("lines and open quotes have limits below a Scope column too") {
  CHECK_THROWS_WITH(read_scoped(scoped_header + std::string(max_scoped_line_bytes + 1, 'x')),
                    ContainsSubstring(":2: the line is longer than 16777216 bytes"));
  CHECK_THROWS_WITH(
      read_scoped(scoped_header + '"' + std::string(10'000, '\n') + "\",,allocate,0x1,8,0x0,\n"),
      ContainsSubstring("a quote on line 2 is never closed"));
}

TEST_CASE("traces with and without a Scope column can be joined") {
  const std::string older = "Action,Pointer,Size\nallocate,0xa,8\nfree,0xa,8\n";
  const trace trace = read_scoped(older + scoped_header + allocation_in("\"/a\"\n") + older);
  CHECK(figures_of(trace) == std::vector{"[a] 8 1 0 1 8"s});
  CHECK(trace.events.size() == 5);
}

TEST_CASE("a title that mentions scopes is not taken for a header") {
  CHECK(read_scoped("Time,Size,Stream,Scope\n" + two_tenants).title == "Time,Size,Stream,Scope");
}

TEST_CASE("a last row that is cut never changes a scope without a warning") {
  const std::string row = allocation_in(GENERATE(R"("/a/q1")", R"("/a/new ""x"", \x3b\\")", "/a/q1", "/c/d"));
  const std::string ending = GENERATE(""s, std::string(5000, '\0'));
  const auto without = figures_of(read_scoped(two_tenants));
  for (std::size_t length = 1; length < row.size(); ++length) {
    INFO(row.substr(0, length));
    const trace cut = read_scoped(std::string{two_tenants}.append(row, 0, length).append(ending));
    REQUIRE(cut.warnings.size() == 1);
    CHECK_THAT(cut.warnings[0], ContainsSubstring("line 10") &&
                                    ContainsSubstring(cut.cut_short ? "left out" : "counts as written"));
    CHECK(cut.events.size() == (cut.cut_short ? 7 : 8));
    if (cut.cut_short) CHECK(figures_of(cut) == without);
  }
  const std::string whole = two_tenants + row;
  CHECK(figures_of(read_scoped(whole + ending)) == figures_of(read_scoped(whole + "\n")));
}

TEST_CASE("a last Scope with no line ending is judged by the scopes above") {
  const auto [row, counted, warning] = GENERATE(table<std::string, bool, std::string>({
      {allocation_in("\"/a/q1\""), true, ""},
      {"1,,free,0x4,7,0x0,", true, ""},
      {allocation_in(""), true, "Scope \"\" may be cut short"},
      {allocation_in("\"/a/q\""), true, "Scope \"/a/q\" may be cut short"},
      {allocation_in("/a/q1"), true, "Scope \"/a/q1\" may be cut short"},
      {allocation_in("/a/q"), false, "Scope \"/a/q\" looks cut short"},
      {allocation_in("\"/say \""), false, "Scope \"/say \" looks cut short"},
      {allocation_in("\"/a/q1"), false, "is not a whole row"},
      {allocation_in("/a/"), true, "Scope \"/a/\" may be cut short"},
      {"1,,allocate,0x9,8,0x0", false, "is not a whole row"},
  }));
  INFO(row);
  const trace trace = read_scoped(two_tenants + R"(1,,allocate,0x8,8,0x0,"/say ""hi""")" + "\n" + row);
  CHECK(trace.events.size() == (counted ? 9 : 8));
  CHECK(trace.cut_short == !counted);
  REQUIRE(trace.warnings.size() == (warning.empty() ? 0 : 1));
  if (!warning.empty()) CHECK_THAT(trace.warnings[0], ContainsSubstring(warning));
}

TEST_CASE("where rows omit an empty Scope, a last row is judged by its Stream") {
  const std::string above = scoped_header + "1,,allocate,0x1,8,0x55e0c2a41b30\n";
  CHECK(read_scoped(above + "1,,free,0x1,8,0x55e0c2a41b30").events.size() == 2);
  CHECK(read_scoped(above + "1,,free,0x1,8,0x55e0").cut_short);
}

TEST_CASE("a damaged trace with scopes is refused, or gives figures that add up") {
  std::mt19937 random{1};
  const std::string noise = ",;\t \"\n/\\x0a\xC2\xA0\xFF";
  cupool::test::scratch_folder folder;
  int opened = 0;
  for (int round = 0; round < 3000; ++round) {
    std::string text = two_tenants;
    for (auto edits = random() % 4 + 1; edits > 0; --edits) {
      text.replace(random() % text.size(), random() % 3, random() % 3, noise[random() % noise.size()]);
    }
    text.resize(text.size() - random() % 30);
    INFO(text);
    try {
      const trace trace = read_trace(folder.write("t.csv", text));
      for (const scope& each : trace.scopes) {
        REQUIRE((!each.name.empty() && each.unfreed_bytes <= each.live_peak));
        REQUIRE(each.live_peak <=
                (each.parent == no_scope ? trace.live_peak : trace.scopes.at(each.parent).live_peak));
      }
      ++opened;
    } catch (const trace_error& error) {
      REQUIRE_THAT(error.what(), ContainsSubstring("t.csv:"));
    }
  }
  CHECK(opened > 300);
}
