// The compiled library: all of the pools but the hit.
#ifndef CUPOOL_COMPILED
#error "cupool: define CUPOOL_COMPILED for this file, and for every file that is to use it"
#endif

#include <cupool/detail/base/process.ipp>
#include <cupool/detail/base/process_wide.ipp>
#include <cupool/detail/base/seats.ipp>
#include <cupool/detail/base/spin_lock.ipp>
#include <cupool/detail/cache/block_cache.ipp>
#include <cupool/detail/cache/live_gauge.ipp>
#include <cupool/detail/driver/load.ipp>
#include <cupool/detail/driver/table.ipp>
#include <cupool/detail/heap/block_table.ipp>
#include <cupool/detail/heap/free_index.ipp>
#include <cupool/detail/heap/heap.ipp>
#include <cupool/detail/heap/runs.ipp>
#include <cupool/detail/heap/start_index.ipp>
#include <cupool/detail/pool/access.ipp>
#include <cupool/detail/pool/creation.ipp>
#include <cupool/detail/pool/defaults.ipp>
#include <cupool/detail/pool/drop_in.ipp>
#include <cupool/detail/pool/handle_counts.ipp>
#include <cupool/detail/pool/pool_state.ipp>
#include <cupool/detail/pool/snapshot.ipp>
#include <cupool/detail/pool/stream_calls.ipp>
#include <cupool/detail/trace/control.ipp>
