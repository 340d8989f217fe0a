// All of cupool that a host compiler can build with only the toolkit. thrust.hpp and rmm.hpp each add to it.
#pragma once

#include <cupool/checks.hpp>
#include <cupool/cub.hpp>
#include <cupool/device_allocator.hpp>
#include <cupool/errors.hpp>
#include <cupool/graph_group.hpp>
#include <cupool/host_allocator.hpp>
#include <cupool/ipc.hpp>
#include <cupool/pools.hpp>
#include <cupool/properties.hpp>
#include <cupool/resources.hpp>
#include <cupool/runtime.hpp>
#include <cupool/scoped_resource.hpp>
#include <cupool/snapshot.hpp>
#include <cupool/trace.hpp>
#include <cupool/unique_buffer.hpp>
