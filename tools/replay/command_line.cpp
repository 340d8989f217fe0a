#include "command_line.hpp"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <functional>
#include <src/base/size_units.hpp>
#include <string_view>
#include <vector>

#include "reader/fields.hpp"

namespace cupool::replay {
namespace {

constexpr const char* introduction =
    R"(Replays an allocation trace through cupool and through cudaMallocAsync, and
prints time, live peak, reserved peak and driver calls.)";

constexpr const char* closing_notes =
    R"(SIZE is in bytes, or has a unit: K or KiB, M or MiB, G or GiB, T or TiB are
powers of 1024; KB, MB, GB and TB of 1000. A line of TRACE may hold 4096 bytes.

Exit status: 0 cupool fitted the trace, 1 error, 2 bad usage, 3 out of memory.

Example: would the job have fitted in 13 GiB, and what held the memory?
cupool-replay --simulate --max-pool-size 13GiB --report job.html job.csv)";

std::uint64_t parse_bytes(const std::string& flag, std::string_view text) {
  if (const auto bytes = detail::parse_size(text)) return *bytes;
  throw usage_error(flag + " is " + cite(text) + ": expected a size such as " + detail::size_examples);
}

memory_kind parse_pool(std::string_view text) {
  for (const memory_kind kind : {memory_kind::device, memory_kind::pinned, memory_kind::managed}) {
    if (is_word(text, name_of(kind))) return kind;
  }
  throw usage_error("--pool is " + cite(text) + ": expected device, pinned or managed");
}

backing parse_backing(std::string_view text) {
  for (const backing which : detail::all_backings) {
    if (is_word(text, detail::name_of(which))) return which;
  }
  throw usage_error("--backing is " + cite(text) + ": expected driver_pool, pages, plain or automatic");
}

int parse_device(std::string_view text) {
  const auto number = whole_number(text);
  if (number && *number <= std::numeric_limits<int>::max()) return static_cast<int>(*number);
  throw usage_error("--device is " + cite(text) + ": expected a GPU's number");
}

void declare_options(CLI::App& app, options& result) {
  using text = const std::string&;
  const auto flag = [&](text name, bool& value, text help) { app.add_flag(name, value, help); };
  const auto valued = [&](text name, text type, text help, const std::function<void(text)>& take) {
    app.add_option_function<std::string>(name, take, help)->type_name(type)->trigger_on_parse();
  };
  const auto size = [&](text name, std::uint64_t& bytes, text help) {
    valued(name, "SIZE", help, [name, &bytes](text value) { bytes = parse_bytes(name, value); });
  };

  app.add_option("TRACE", result.trace_path)
      ->description(
          "required: a file from CUPOOL_TRACE, an RMM log, or - for standard input; plain, xz, gzip or zstd")
      ->type_name("");

  app.option_defaults()->group("Replay")->disable_flag_override()->take_last();
  flag("--simulate", result.simulate, "use a simulated driver; needs no GPU");
  valued("--device", "N", "the GPU to use (default 0)",
         [&](text value) { result.device = parse_device(value); });
  flag("--retry-failures", result.retry_failures, "also make the requests that failed in the trace");

  app.option_defaults()->group("Pool");
  valued("--pool", "KIND", "device (default), pinned or managed",
         [&](text value) { result.pool = parse_pool(value); });
  valued("--backing", "NAME",
         "driver_pool, pages or plain (default: automatic, which is CUPOOL_BACKING, or else driver_pool)",
         [&](text value) { result.backing = parse_backing(value); });
  size("--initial-pool-size", result.initial_pool_size, "reserve this much at the start (default 0)");
  size("--max-pool-size", result.max_pool_size, "fail rather than hold more (default: no limit)");
  size("--overflow-size", result.overflow_size,
       "put up to this much on the host rather than fail; chooses pages (default 0)");
  valued("--release-threshold", "SIZE", "idle memory above this is released (default max)", [&](text value) {
    result.release_threshold = is_word(value, "max") ? std::numeric_limits<std::uint64_t>::max()
                                                     : parse_bytes("--release-threshold", value);
  });
  app.add_flag_callback(
      "--no-cache", [&] { result.cache = false; }, "make each block its own driver allocation");
  flag("--shareable", result.shareable, "make the pool shareable between processes");

  app.option_defaults()->group("Output");
  flag("--json", result.json, "print JSON instead of a table");
  valued("--report", "FILE", "also write a self-contained HTML page", [&](text value) {
    if (value.empty()) throw usage_error("--report needs a file name");
    result.report_path = value;
  });
  flag("-q,--quiet", result.quiet, "show no progress");
  app.set_help_flag("-h,--help", "print this help");
  app.set_version_flag("--version", "cupool-replay " CUPOOL_REPLAY_VERSION, "print the version");
}

/// Two GNU conventions that CLI11 lacks: `--sim` stands for the one option that begins so, and `--report=`
/// does not take the next word as its value.
void spell_out(const CLI::App& app, std::string& word) {
  if (!starts_with(word, "--")) return;
  const std::string name = word.substr(0, word.find('='));
  if (word == name + "=") throw usage_error(cite(word) + " needs a value");
  const auto matches =
      app.get_options([&](const CLI::Option* option) { return starts_with(option->get_name(), name); });
  if (matches.size() == 1) word.replace(0, name.size(), matches.front()->get_name());
}

void check_operands(const CLI::App& app) {
  for (const std::string& word : app.remaining()) {
    if (word == "--") continue;
    if (word.size() > 1 && word.front() == '-') throw usage_error("unknown option " + cite(word));
    throw usage_error("one trace at a time: " + cite(word) + " is a second");
  }
  if (app.count("TRACE") == 0) throw usage_error("name a trace, or - for standard input");
}

void check_combination(const options& given) {
  if (given.max_pool_size != 0 && given.initial_pool_size > given.max_pool_size) {
    throw usage_error("--initial-pool-size is above --max-pool-size");
  }
  if (given.backing == backing::pages &&
      (given.pool != memory_kind::device || !given.cache || given.shareable)) {
    throw usage_error("--backing pages needs a device pool, without --no-cache and --shareable");
  }
  if (given.overflow_size != 0 &&
      (given.pool != memory_kind::device || !given.cache || given.shareable ||
       given.backing == backing::plain || given.backing == backing::driver_pool)) {
    throw usage_error("--overflow-size needs a device pool on pages, without --no-cache and --shareable");
  }
  if (given.backing == backing::plain && given.shareable) {
    throw usage_error("--backing plain cannot go with --shareable");
  }
}

}  // namespace

std::variant<options, std::string> parse_command_line(int argc, char** argv) {
  options result;
  CLI::App app{introduction, "cupool-replay"};
  app.footer(closing_notes)->allow_extras();
  declare_options(app, result);

  std::vector<std::string> words(argv + 1, argv + argc);
  std::for_each(words.begin(), std::find(words.begin(), words.end(), "--"),
                [&](std::string& word) { spell_out(app, word); });
  try {
    app.parse(std::vector<std::string>(words.rbegin(), words.rend()));  // CLI11 takes them from the back.
  } catch (const CLI::CallForHelp&) {
    return app.help();
  } catch (const CLI::CallForVersion&) {
    return app.version() + '\n';
  } catch (const CLI::ParseError& error) {
    throw usage_error(error.what());
  }
  check_operands(app);
  check_combination(result);
  return result;
}

}  // namespace cupool::replay
