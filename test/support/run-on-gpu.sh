#!/bin/sh
# Runs a command if there is a GPU. Otherwise exits with 4, which the tests' CMake files declare as "skipped".
nvidia-smi -L 2> /dev/null | grep -q '^GPU' && exec "$@"
echo "skipped: no GPU"
exit 4
