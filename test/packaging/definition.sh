#!/usr/bin/env bash
# definition.sh <compiler> <include flag>...: includes CCCL before cupool, without the definition that old ones need.
set -euo pipefail
compile() { "${compiler[@]}" -std=c++17 -fsyntax-only -xc++ - 2>&1; }
compiler=("$@")

output=$(compile <<< $'#include <cuda/memory_resource>\n#include <cupool/cupool.hpp>') && exit
echo "$output"
(($(grep -c 'error:' <<< "$output") == 1))
grep -q 'error: .*cupool: compile with -DLIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE' <<< "$output"
