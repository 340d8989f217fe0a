#!/usr/bin/env bash
# symbols.sh <namespace> <library> <other library>...: every name of cupool's that the library exports is in that
# namespace, and none is exported by the others too.
set -euo pipefail
exported() { nm --dynamic --defined-only --just-symbols "$1" | grep cupool | sort; }

names=$(exported "$2")
(($(wc -l <<< "$names") > 100)) || { echo "too few symbols to judge by: $names"; exit 1; }
if c++filt <<< "$names" | grep -P "cupool::(?!$1::)"; then echo "these are outside cupool::$1"; exit 1; fi
for other in "${@:3}"; do
  if comm -12 <(echo "$names") <(exported "$other") | grep .; then echo "$other exports these too"; exit 1; fi
done
