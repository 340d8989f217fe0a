#!/usr/bin/env bash
# replay.sh <cmake> <build folder of tools/replay> <trace>: installs cupool-replay, and runs it with no environment.
set -euo pipefail
prefix=$(mktemp -d)
trap 'rm -rf "$prefix"' EXIT

"$1" --install "$2" --prefix "$prefix"
env -i "$prefix/bin/cupool-replay" --simulate "$3" | grep '^Trace:  16,537 events'
