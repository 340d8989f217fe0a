// cupool-replay: replays an allocation trace and shows where the memory went.
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <exception>
#include <string>
#include <system_error>
#include <variant>

#include "command_line.hpp"
#include "json.hpp"
#include "progress.hpp"
#include "replay.hpp"
#include "report.hpp"
#include "summary.hpp"
#include "text.hpp"
#include "trace_reader.hpp"

namespace cupool::replay {
namespace {

enum exit_status { succeeded = 0, failed = 1, bad_usage = 2, did_not_fit = 3 };

void complain(const std::string& message) {
  std::fprintf(stderr, "cupool-replay: %s\n", printable(message).c_str());
}

[[noreturn]] void cannot_write(const std::string& name) {
  throw std::system_error(errno, std::generic_category(), "cannot write " + name);
}

void print(const std::string& text) {
  if (std::fputs(text.c_str(), stdout) < 0 || std::fflush(stdout) != 0) cannot_write("to standard output");
}

void save(const std::string& path, const std::string& text) {
  std::FILE* const file = std::fopen(path.c_str(), "we");
  if (file == nullptr) cannot_write(path);
  const bool written = std::fputs(text.c_str(), file) >= 0;
  if (std::fclose(file) != 0 || !written) cannot_write(path);
}

/// Finds a bad report path before a long replay, not after it.
void check_report_path(const options& options) {
  const std::string& path = options.report_path;
  struct stat report{};
  struct stat input{};
  if (::stat(path.c_str(), &report) != 0) {
    const std::string folder = path.substr(0, path.rfind('/') + 1) + ".";
    if (::access(folder.c_str(), W_OK) != 0) cannot_write(path);
    return;
  }
  const int status =
      options.trace_path == "-" ? ::fstat(STDIN_FILENO, &input) : ::stat(options.trace_path.c_str(), &input);
  if (status == 0 && input.st_dev == report.st_dev && input.st_ino == report.st_ino) {
    throw usage_error("--report would overwrite the trace");
  }
  if (S_ISDIR(report.st_mode)) throw usage_error("--report names a folder, and needs a file name");
  if (::access(path.c_str(), W_OK) != 0) cannot_write(path);
}

exit_status replay_and_print(options options) {
  if (!options.report_path.empty()) check_report_path(options);
  trace trace;
  outcome outcome;
  {
    progress progress{options.quiet};
    trace = read_trace(options.trace_path, {options.retry_failures, [&](std::size_t events, double part) {
                                              progress.update("reading", events, part);
                                            }});
    outcome = run(trace, options, progress);
  }
  options.backing = outcome.backing_in_effect;
  for (const std::string& warning : trace.warnings) complain("warning: " + warning);
  if (options.json) {
    write_json(trace, options, outcome, print);
  } else {
    print(table_text(trace, options, outcome));
  }
  if (!options.report_path.empty()) save(options.report_path, report_html(trace, options, outcome));
  return outcome.cupool.fitted ? succeeded : did_not_fit;
}

}  // namespace
}  // namespace cupool::replay

int main(int argc, char** argv) {
  using namespace cupool::replay;
  try {
    const auto request = parse_command_line(argc, argv);
    if (const auto* wanted = std::get_if<options>(&request)) return replay_and_print(*wanted);
    print(std::get<std::string>(request));
    return succeeded;
  } catch (const usage_error& error) {
    complain(std::string{error.what()} + " (see --help)");
    return bad_usage;
  } catch (const std::exception& error) {
    complain(error.what());
    return failed;
  }
}
