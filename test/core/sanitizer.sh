#!/usr/bin/env bash
# Under compute-sanitizer, with no setting changed, misuse is reported and the GPU tests are clean.
# Arguments: scenario_gpu, conformance_gpu, core_gpu, then any other test programs.
set -u
command -v compute-sanitizer > /dev/null || { echo "skipped: no compute-sanitizer"; exit 4; }

expect_report() {
  local output
  output=$(compute-sanitizer "$1" "$2" 2>&1)
  grep -m1 "$3" <<< "$output" || { echo "$output"; echo "not reported: $2"; exit 1; }
}
for backing in driver_pool pages; do
  CUPOOL_BACKING=$backing expect_report "$1" overrun "Invalid __global__ write of size 1"
  CUPOOL_BACKING=$backing expect_report "$1" use-after-free "Invalid __global__ read of size 1"
done

# With the cache forced on, the tool sees pages move, and no use of an address that is not mapped.
CUPOOL_CACHE=1 compute-sanitizer --error-exitcode 1 --report-api-errors no "$3" "[moves]" || exit

# The tests provoke failing driver calls on purpose.
for program in "${@:2}"; do
  compute-sanitizer --error-exitcode 1 --track-stream-ordered-races all --report-api-errors no "$program" || exit
done
