// The compiled library: sharing between processes.
#ifndef CUPOOL_COMPILED
#error "cupool: define CUPOOL_COMPILED for this file, and for every file that is to use it"
#endif

#include <cupool/detail/ipc/buffer.ipp>
#include <cupool/detail/ipc/channel.ipp>
#include <cupool/detail/ipc/handles.ipp>
