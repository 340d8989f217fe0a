# shellcheck shell=bash disable=SC2034
# Sourced by the scripts in this folder. Each need_* function uses what is installed and brings what is missing
# into $CUPOOL_DEPS (default: .deps in the checkout).
set -euo pipefail

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
cd "$root"
export CUPOOL_DEPS=${CUPOOL_DEPS:-$root/.deps}
export CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
export PATH=$CUPOOL_DEPS/tools/bin:$PATH:/usr/local/cuda/bin
jobs=$CMAKE_BUILD_PARALLEL_LEVEL

# Lets ccache share results between checkouts.
export CCACHE_BASEDIR=$root CCACHE_NOHASHDIR=1

have() { command -v "$1" > /dev/null; }
step() { printf '\n== %s\n' "$*"; }
die() { echo "error: $*" >&2; exit 1; }
have_gpu() { nvidia-smi -L 2> /dev/null | grep -q '^GPU'; }

# pip_install <folder> <pip argument>...: unpacks wheels into $CUPOOL_DEPS/<folder>, once.
pip_install() {
  local target=$CUPOOL_DEPS/$1
  shift
  [[ -f $target/.installed && $(< "$target/.installed") == "$*" ]] && return
  rm -rf "$target"
  PIP_ROOT_USER_ACTION=ignore python3 -m pip install --quiet --disable-pip-version-check --no-deps \
    --target "$target" "$@" || return
  echo "$*" > "$target/.installed"
}

# pip_program <name> <version>: makes a program that is published as a wheel the first of its name in PATH.
pip_program() {
  pip_install "$1" "$1==$2" || die "cannot install $1 $2"
  mkdir -p "$CUPOOL_DEPS/tools/bin"
  ln -sf "$(find "$CUPOOL_DEPS/$1" -type f -name "$1" -size +100k -print -quit)" "$CUPOOL_DEPS/tools/bin/$1"
  hash -r
}

# conda_install <folder> <spec>...: unpacks conda-forge packages into $CUPOOL_DEPS/<folder>, once.
conda_install() {
  local target=$CUPOOL_DEPS/$1 client
  compgen -G "$target/conda-meta/*.json" > /dev/null && return
  for client in micromamba mamba conda; do
    have $client || continue
    $client create --quiet --yes --prefix "$target" --override-channels -c conda-forge --no-deps "${@:2}" \
      > /dev/null && return
    rm -rf "$target"
  done
  return 1
}

# system_has <package> <version>: whether CMake finds it without help.
system_has() {
  local probe status=0
  probe=$(mktemp -d)
  printf 'cmake_minimum_required(VERSION 3.25)\nproject(probe CXX)\nfind_package(%s %s CONFIG REQUIRED)\n' \
    "$1" "$2" > "$probe/CMakeLists.txt"
  cmake -S "$probe" -B "$probe/build" > /dev/null 2>&1 || status=1
  rm -rf "$probe"
  return $status
}

need_toolchain() {
  have nvcc || die "nvcc is not in PATH: install the CUDA Toolkit, 12.9 or later"
  have "${CXX:-c++}" || die "no C++ compiler: install g++ or clang++"
  local version
  version=$(cmake --version 2> /dev/null | sed -n '1s/.* //p') || true
  if ! printf '3.25\n%s\n' "$version" | sort -CV; then
    pip_install cmake cmake==3.31.6 || die "install CMake 3.25 or later"
    export PATH=$CUPOOL_DEPS/cmake/cmake/data/bin:$PATH
  fi
  have ninja || have make || pip_program ninja 1.13.0
}

# If neither the system nor conda-forge has one of these two, CMake fetches its source. They are pinned, since
# conda-forge's newer builds can need a newer standard library than the system's.
need_catch2() {
  [[ -d $CUPOOL_DEPS/catch2/lib ]] || system_has Catch2 3.5 || conda_install catch2 catch2=3.6.0 || true
}
need_benchmark() {
  [[ -d $CUPOOL_DEPS/benchmark/lib ]] || system_has benchmark 1.7 || conda_install benchmark benchmark=1.8.4 || true
}

# RMM's package brings its own CCCL. Without it, what needs RMM is left out of the build.
need_rmm() {
  pip_install rmm --python-version 3.12 --only-binary=:all: librmm-cu13==26.10.0 rapids-logger==0.3.0
}

# The Python package's binding library.
nanobind=nanobind==3.1.0

# The two ends of what the PyTorch backend supports.
torch_versions=(2.11.0 2.16.0)

# need_torch <version>: the headers and libraries that the backend is built against, in $CUPOOL_DEPS/torch-<version>.
need_torch() (
  target=$CUPOOL_DEPS/torch-$1
  mkdir -p "$target"
  exec 9> "$target/.lock" && flock 9
  [[ -f $target/.installed ]] && exit
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --no-cache-dir --python-version 3.12 \
    --only-binary=:all: --dest "$target" "torch==$1" || die "cannot download PyTorch $1"
  python3 - "$target" "$target"/*.whl << 'END'
import re, sys, zipfile
with zipfile.ZipFile(sys.argv[2]) as wheel:
    wanted = re.compile(r"torch/(include/(?!ATen/ops/)|lib/lib(c10|c10_cuda|torch_cpu)\.so$)")
    wheel.extractall(sys.argv[1], filter(wanted.match, wheel.namelist()))
END
  rm "$target"/*.whl
  touch "$target/.installed"
)

# Pinned, since both change their verdicts between releases.
need_linters() {
  pip_program clang-format 23.1.5
  pip_program clang-tidy 23.1.7
}

# configure <build folder> <cmake argument>...: with Ninja if there is one and the folder is new.
configure() {
  local folder=$1 generator=()
  shift
  if [[ ! -f $folder/CMakeCache.txt ]] && have ninja; then generator=(-G Ninja); fi
  cmake -B "$folder" "${generator[@]}" --log-level=WARNING "$@"
}
