// Sharing pool memory between processes. See docs/sharing.md.
#pragma once

#include <cupool/ipc/buffer.hpp>
#include <cupool/ipc/channel.hpp>
#include <cupool/ipc/error.hpp>
#include <cupool/ipc/handles.hpp>
#include <cupool/ipc/limits.hpp>
