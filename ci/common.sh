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
quiet_pip() { PIP_ROOT_USER_ACTION=ignore python3 -m pip --quiet --disable-pip-version-check "$@"; }

# pip_install <folder> <pip argument>...: unpacks wheels into $CUPOOL_DEPS/<folder>, once.
pip_install() {
  local target=$CUPOOL_DEPS/$1
  shift
  [[ -f $target/.installed && $(< "$target/.installed") == "$*" ]] && return
  rm -rf "$target"
  quiet_pip install --no-deps --target "$target" "$@" || return
  echo "$*" > "$target/.installed"
}

# pip_program <name> <version>: makes a program that is published as a wheel the first of its name in PATH.
pip_program() {
  pip_install "$1" "$1==$2" || die "cannot install $1 $2"
  mkdir -p "$CUPOOL_DEPS/tools/bin"
  ln -sf "$(find "$CUPOOL_DEPS/$1" -type f -name "$1" -size +100k -print -quit)" "$CUPOOL_DEPS/tools/bin/$1"
  hash -r
}

# conda_create <folder> <spec>...: installs conda-forge packages into $CUPOOL_DEPS/<folder>, once.
conda_create() {
  local target=$CUPOOL_DEPS/$1 client
  compgen -G "$target/conda-meta/*.json" > /dev/null && return
  for client in micromamba mamba conda; do
    have $client || continue
    $client create --quiet --yes --prefix "$target" --override-channels -c conda-forge "${@:2}" > /dev/null && return
    rm -rf "$target"
  done
  return 1
}

# The same, without what they depend on.
conda_install() { conda_create "$1" --no-deps "${@:2}"; }

# source_install <folder> <GitHub repository> <tag> <folder of its CMakeLists.txt> <cmake argument>...: builds a
# static library, and adds it to $CUPOOL_DEPS/<folder>.
source_install() (
  prefix=$CUPOOL_DEPS/$1
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  echo "Building $2 $3"
  {
    git clone --depth 1 --branch "$3" "https://github.com/$2.git" "$work/source" &&
      configure "$work/build" -S "$work/source/$4" -DCMAKE_BUILD_TYPE=Release -DCMAKE_{INSTALL_PREFIX,PREFIX_PATH}="$prefix" \
        -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DBUILD_{SHARED_LIBS,TESTING}=OFF "${@:5}" &&
      cmake --build "$work/build" --target install
  } > "$work/log" 2>&1 || { tail -n 30 "$work/log" >&2 && false; }
)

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

# system_has_static <library>...: whether the compiler finds each as a static library.
system_has_static() {
  local name
  for name; do [[ $("${CXX:-c++}" -print-file-name="lib$name.a") == /* ]] || return; done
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

# The libraries of cupool-replay and of its trace reader, which the benchmarks use too.
conda_cli11=cli11=2.6.2
conda_json=nlohmann_json=3.12.0
conda_unpackers=(libarchive=3.8.9 liblzma-static=5.8.3 zstd-static=1.5.7 zlib=1.3.2)
need_replay_libraries() {
  [[ -d $CUPOOL_DEPS/cli11/include ]] || system_has CLI11 2.1 || conda_install cli11 $conda_cli11 ||
    source_install cli11 CLIUtils/CLI11 v2.6.2 . -DCLI11_BUILD_{TESTS,EXAMPLES,DOCS}=OFF ||
    die "cannot install CLI11: see docs/install.md"
  [[ -d $CUPOOL_DEPS/json/include ]] || system_has nlohmann_json 3.9 || conda_install json $conda_json ||
    source_install json nlohmann/json v3.12.0 . -DJSON_BuildTests=OFF ||
    die "cannot install nlohmann/json: see docs/install.md"
  [[ -f $CUPOOL_DEPS/libarchive/lib/libarchive.a ]] || system_has_static archive lzma zstd z ||
    conda_install libarchive "${conda_unpackers[@]}" ||
    build_libarchive || die "cannot install libarchive: see docs/install.md"
}
build_libarchive() {
  source_install libarchive madler/zlib v1.3.1 . -DZLIB_BUILD_EXAMPLES=OFF &&
    source_install libarchive tukaani-project/xz v5.8.1 . -DXZ_{NLS,DOC,TOOL_{XZ,XZDEC,LZMADEC,LZMAINFO}}=OFF &&
    source_install libarchive facebook/zstd v1.5.7 build/cmake -DZSTD_{BUILD_{PROGRAMS,SHARED},LEGACY_SUPPORT}=OFF &&
    source_install libarchive libarchive/libarchive v3.7.4 . \
      -DENABLE_{TAR,CPIO,CAT,UNZIP,TEST,WERROR,ACL,OPENSSL,LIBB2,LZ4,BZip2,LIBXML2,EXPAT}=OFF
}

# RMM's package brings its own CCCL. Without it, what needs RMM is left out of the build.
need_rmm() {
  pip_install rmm --python-version 3.12 --only-binary=:all: librmm-cu13==26.10.0 rapids-logger==0.3.0
}

# cuCollections has no package of its own, but RAFT's has its headers. Without them, their test is left out.
need_cuco() { pip_install cuco --python-version 3.12 --only-binary=:all: libraft-cu13==25.12.0; }

# The Python package's binding library.
nanobind=nanobind==3.1.0

# What builds, checks and tests that package, for the python3 in PATH.
need_python_tools() {
  local tools=(auditwheel==6.8.2 build==1.6.1 mypy==2.5.0 "$nanobind" patchelf==0.19.3.0 pytest==9.2.0 ruff==0.17.8
    scikit-build-core==1.2.1 wheel==0.48.0)
  python_tools=$CUPOOL_DEPS/python-$(python3 -c 'import sys; print(sys.implementation.cache_tag)')
  if [[ ! -f $python_tools/.installed || $(< "$python_tools/.installed") != "${tools[*]}" ]]; then
    rm -rf "$python_tools"
    quiet_pip install --target "$python_tools" "${tools[@]}"
    echo "${tools[*]}" > "$python_tools/.installed"
  fi
  export PYTHONPATH=$python_tools${PYTHONPATH:+:$PYTHONPATH} PATH=$python_tools/bin:$PATH
  if have ccache; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
}

# PyPI's releases of PyTorch that the backend supports, the oldest first.
torch_versions=(2.11.0 2.12.0 2.12.1 2.13.0 2.14.0 2.14.1 2.15.0 2.16.0)

# need_torch <version>: the headers and libraries that the backend is built against, in $CUPOOL_DEPS/torch-<version>.
need_torch() (
  target=$CUPOOL_DEPS/torch-$1
  mkdir -p "$target"
  exec 9> "$target/.lock" && flock 9
  [[ -f $target/.installed && -f $target/torch/version.py ]] && exit
  quiet_pip download --no-deps --no-cache-dir --python-version 3.12 --only-binary=:all: --dest "$target" "torch==$1" ||
    die "cannot download PyTorch $1"
  python3 - "$target" "$target"/*.whl << 'END'
import re, sys, zipfile
with zipfile.ZipFile(sys.argv[2]) as wheel:
    wanted = re.compile(r"torch/(include/(?!ATen/ops/)|lib/lib(c10|c10_cuda|torch_cpu)\.so$|version\.py$)")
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
