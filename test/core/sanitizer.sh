#!/usr/bin/env bash
# Under compute-sanitizer, with no setting changed, misuse is reported and the GPU tests are clean.
# Arguments: scenario_gpu, then the test programs.
set -u
command -v compute-sanitizer > /dev/null || { echo "skipped: no compute-sanitizer"; exit 4; }

expect_report() {
  local output
  output=$(compute-sanitizer "$1" "$2" 2>&1)
  grep -m1 "$3" <<< "$output" || { echo "$output"; echo "not reported: $2"; exit 1; }
}
expect_report "$1" overrun "Invalid __global__ write of size 1"
expect_report "$1" use-after-free "Invalid __global__ read of size 1"

# The tests provoke failing driver calls on purpose.
for program in "${@:2}"; do
  compute-sanitizer --error-exitcode 1 --track-stream-ordered-races all --report-api-errors no "$program" || exit
done
