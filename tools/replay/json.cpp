#include "json.hpp"

#include <limits>
#include <nlohmann/json.hpp>

#include "scope_json.hpp"
#include "scope_summary.hpp"
#include "summary.hpp"
#include "text.hpp"

namespace cupool::replay {
namespace {

using json = nlohmann::ordered_json;

/// Raised when a member changes its meaning or goes; new members keep it.
constexpr int json_version = 1;

json path_json(const trace& trace, std::uint32_t scope) {
  return scope == no_scope ? json() : json(scope_path(trace, scope));
}

json worst_failure_json(const trace& trace) {
  if (trace.failures.empty()) return nullptr;
  const failure& worst = largest_failure(trace);
  json members{{"line", worst.line}, {"requested_bytes", worst.bytes}, {"live_bytes", worst.live_bytes}};
  if (!trace.scopes.empty()) members["scope"] = path_json(trace, worst.scope);
  return members;
}

json trace_json(const trace& trace, const options& options) {
  return {{"file", printable(options.trace_path)},
          {"events", trace.events.size()},
          {"allocations", trace.allocations},
          {"threads", trace.threads.size()},
          {"streams", trace.streams.size()},
          {"live_peak_bytes", trace.live_peak},
          {"unmatched_frees", trace.unmatched_frees},
          {"unfreed_blocks", trace.unfreed_blocks},
          {"unfreed_bytes", trace.unfreed_bytes},
          {"failed_allocations", trace.failures.size()},
          {"worst_failure", worst_failure_json(trace)},
          {"cut_short", trace.cut_short}};
}

json pool_json(const options& options) {
  const bool keeps_all = options.release_threshold == std::numeric_limits<std::uint64_t>::max();
  return {{"kind", name_of(options.pool)},
          {"initial_pool_size", options.initial_pool_size},
          {"max_pool_size", options.max_pool_size == 0 ? json() : json(options.max_pool_size)},
          {"release_threshold", keeps_all ? json() : json(options.release_threshold)},

          {"cache", options.cache},
          {"shareable", options.shareable},
          {"backing", detail::name_of(options.backing)}};
}

json measurement_json(const trace& trace, const measurement& result) {
  json members{{"allocator", result.allocator},
               {"fitted", result.fitted},
               {"out_of_memory_line", result.fitted ? json() : json(trace.origins[result.events].line)},
               {"events", result.events},
               {"seconds", result.seconds},
               {"warm_seconds", result.warm_seconds ? json(*result.warm_seconds) : json()},
               {"live_peak_bytes", result.live_peak},
               {"reserved_peak_bytes", result.reserved_peak},
               {"driver_calls", result.driver_calls}};
  if (!trace.scopes.empty()) {
    members["out_of_memory_scope"] =
        path_json(trace, result.fitted ? no_scope : trace.scope_of(result.events));
  }
  return members;
}

}  // namespace

void write_json(const trace& trace, const options& options, const outcome& outcome, const text_sink& write) {
  const json results =
      json::array({measurement_json(trace, outcome.cupool), measurement_json(trace, outcome.baseline)});
  const json all{{"version", json_version},
                 {"simulated", options.simulate},
                 {"gpu", options.simulate ? json() : json(outcome.gpu)},
                 {"trace", trace_json(trace, options)},
                 {"pool", pool_json(options)},
                 {"results", results},
                 {"warnings", trace.warnings}};
  const std::string text =
      all.dump(/*indent=*/2, ' ', /*ensure_ascii=*/false, json::error_handler_t::replace);
  const std::size_t end_of_members = text.rfind('\n');
  write(text.substr(0, end_of_members));
  if (options.overflow_size != 0) {
    const json overflow{{"size", options.overflow_size},
                        {"allocations", outcome.cupool.overflowed},
                        {"host_peak_bytes", outcome.cupool.host_peak}};
    write(",\n  \"overflow\": " + overflow.dump());
  }
  if (!trace.scopes.empty()) {
    write(",\n  \"scopes\": ");
    write_scopes_json(trace, write);
  }
  write(text.substr(end_of_members) + '\n');
}

}  // namespace cupool::replay
