// Starting and stopping the recorder.

#include <cstdlib>
#include <cupool/trace.hpp>

#include "recorder.hpp"

CUPOOL_BEGIN_NAMESPACE

void start_trace(const std::string& path) { detail::trace::recorder::instance().start(path); }

std::vector<std::string> stop_trace() { return detail::trace::recorder::instance().stop(); }

void detail::trace_if_environment_asks() {
  const char* const path = std::getenv("CUPOOL_TRACE");
  if (path != nullptr && *path != '\0') trace::recorder::instance().start_from_environment(path);
}

CUPOOL_END_NAMESPACE
