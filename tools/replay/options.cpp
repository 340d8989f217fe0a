#include "options.hpp"

#include <getopt.h>

#include <array>
#include <cctype>
#include <cupool/detail/base/size_units.hpp>
#include <string_view>

#include "reader/fields.hpp"
#include "text.hpp"

namespace cupool::replay {
namespace {

constexpr std::uint64_t unlimited = std::numeric_limits<std::uint64_t>::max();

std::uint64_t parse_bytes(const std::string& flag, std::string_view text) {
  if (const auto plain = whole_number(text)) return *plain;
  if (const auto with_unit = detail::parse_size(text)) return *with_unit;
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

void apply(options& result, int code, const char* value) {
  switch (code) {
    case 's':
      result.simulate = true;
      break;
    case 'j':
      result.json = true;
      break;
    case 'q':
      result.quiet = true;
      break;
    case 'h':
      result.help = true;
      break;
    case 'v':
      result.version = true;
      break;
    case 'f':
      result.retry_failures = true;
      break;
    case 'n':
      result.cache = false;
      break;
    case 'x':
      result.shareable = true;
      break;
    case 'p':
      result.pool = parse_pool(value);
      break;
    case 'b':
      result.backing = parse_backing(value);
      break;
    case 'd':
      result.device = parse_device(value);
      break;
    case 'i':
      result.initial_pool_size = parse_bytes("--initial-pool-size", value);
      break;
    case 'm':
      result.max_pool_size = parse_bytes("--max-pool-size", value);
      break;
    case 't':
      result.release_threshold =
          is_word(value, "max") ? unlimited : parse_bytes("--release-threshold", value);
      break;
    default:
      if (*value == '\0') throw usage_error("--report needs a file name");
      result.report_path = value;
  }
}

}  // namespace

options parse_options(int argc, char** argv) {
  static constexpr std::array<option, 16> flags{{{"simulate", no_argument, nullptr, 's'},
                                                 {"json", no_argument, nullptr, 'j'},
                                                 {"quiet", no_argument, nullptr, 'q'},
                                                 {"help", no_argument, nullptr, 'h'},
                                                 {"version", no_argument, nullptr, 'v'},
                                                 {"retry-failures", no_argument, nullptr, 'f'},
                                                 {"no-cache", no_argument, nullptr, 'n'},
                                                 {"shareable", no_argument, nullptr, 'x'},
                                                 {"pool", required_argument, nullptr, 'p'},
                                                 {"backing", required_argument, nullptr, 'b'},
                                                 {"device", required_argument, nullptr, 'd'},
                                                 {"initial-pool-size", required_argument, nullptr, 'i'},
                                                 {"max-pool-size", required_argument, nullptr, 'm'},
                                                 {"release-threshold", required_argument, nullptr, 't'},
                                                 {"report", required_argument, nullptr, 'r'},
                                                 {}}};
  options result;
  for (int code = 0; (code = ::getopt_long(argc, argv, ":hq", flags.data(), nullptr)) != -1;) {
    if (code == ':') throw usage_error(cite(argv[optind - 1]) + " needs a value");
    if (code == '?') {
      const bool is_long = starts_with(argv[optind - 1], "--");
      throw usage_error("unknown option " +
                        cite(is_long ? argv[optind - 1] : std::string{'-', static_cast<char>(optopt)}));
    }
    apply(result, code, optarg);
  }
  if (result.help || result.version) return result;
  if (optind == argc) throw usage_error("name a trace, or - for standard input");
  if (optind + 1 < argc) throw usage_error("one trace at a time: " + cite(argv[optind + 1]) + " is a second");
  result.trace_path = argv[optind];
  if (result.max_pool_size != 0 && result.initial_pool_size > result.max_pool_size) {
    throw usage_error("--initial-pool-size is above --max-pool-size");
  }
  if (result.backing == backing::pages &&
      (result.pool != memory_kind::device || !result.cache || result.shareable)) {
    throw usage_error("--backing pages needs a device pool, without --no-cache and --shareable");
  }
  if (result.backing == backing::plain && result.shareable)
    throw usage_error("--backing plain cannot go with --shareable");
  return result;
}

const char* help_text() {
  return R"(Usage: cupool-replay [OPTION]... TRACE

Replays an allocation trace through cupool and through cudaMallocAsync, and prints
time, live peak, reserved peak and driver calls. TRACE comes from CUPOOL_TRACE=FILE
or is an RMM log. It may be compressed (xz, gzip, zstd), or - for standard input.

Replay:
  --simulate                 use a simulated driver; needs no GPU
  --device N                 the GPU to use (default 0)
  --retry-failures           also make the requests that failed in the trace
Pool:
  --pool KIND                device (default), pinned or managed
  --backing NAME             driver_pool, pages or plain (default: automatic,
                             which is CUPOOL_BACKING, or else driver_pool)
  --initial-pool-size SIZE   reserve this much at the start (default 0)
  --max-pool-size SIZE       fail rather than hold more (default: no limit)
  --release-threshold SIZE   idle memory above this is released (default max)
  --no-cache                 make each block its own driver allocation
  --shareable                make the pool shareable between processes
Output:
  --json                     print JSON instead of a table
  --report FILE              also write a self-contained HTML page
  -q, --quiet                show no progress
  -h, --help, --version

SIZE is in bytes, or has a unit: K or KiB, M or MiB, G or GiB, T or TiB are powers
of 1024; KB, MB, GB and TB of 1000. A line of TRACE may hold up to 4096 bytes.

Exit status: 0 cupool fitted the trace, 1 error, 2 bad usage, 3 out of memory.

Example: would the job have fitted in 13 GiB, and what held the memory?
  cupool-replay --simulate --max-pool-size 13GiB --report job.html job.csv
)";
}

std::string describe_pool(const options& options) {
  std::string text = name_of(options.pool);
  if (options.backing == backing::pages) text += ", on pages";
  if (options.backing == backing::plain) text += ", on plain allocations";
  if (options.initial_pool_size != 0) text += ", initial size " + bytes_text(options.initial_pool_size);
  if (options.max_pool_size != 0) text += ", at most " + bytes_text(options.max_pool_size);
  if (options.release_threshold != unlimited) {
    text += ", release threshold " + bytes_text(options.release_threshold);
  }
  if (!options.cache) text += ", no cache";
  if (options.shareable) text += ", shareable";
  return text;
}

}  // namespace cupool::replay
