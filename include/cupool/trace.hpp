// Records every allocation and free, for cupool-replay. CUPOOL_TRACE=file does so for an unchanged program.
#pragma once

#include <cupool/detail/base/abi.hpp>
#include <cupool/detail/base/compiler.hpp>
#include <string>
#include <vector>

CUPOOL_BEGIN_NAMESPACE

/// Records all pools of this process, each in a file of its own, and ends any trace in progress. The first
/// pool used gets `path`; an earlier trace of that name is renamed, never overwritten.
/// Throws `std::system_error` if the file cannot be made, and then leaves tracing off.
CUPOOL_API void start_trace(const std::string& path);

/// Ends the trace and returns its files. A program need not call this: each row is written as it happens.
CUPOOL_API std::vector<std::string> stop_trace();

CUPOOL_END_NAMESPACE
