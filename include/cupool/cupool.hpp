// Pools, resources and everything else that a plain host compiler can build, apart from sharing, RMM and
// the runtime's functions.
#pragma once

#include <cupool/errors.hpp>
#include <cupool/graph_group.hpp>
#include <cupool/host_allocator.hpp>
#include <cupool/pools.hpp>
#include <cupool/properties.hpp>
#include <cupool/resources.hpp>
#include <cupool/snapshot.hpp>
#include <cupool/trace.hpp>
#include <cupool/unique_buffer.hpp>
