#!/usr/bin/env bash
# check.sh install|archive|subdirectory|fetch|command-line <version>: builds and runs consumer/ outside the checkout.
set -euo pipefail
way=$1
version=$2
cmake=${CMAKE:-cmake}
here=$(cd "$(dirname "$0")" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

fail() { echo "FAILED: $*" >&2; exit 1; }

mkdir cupool
cp -r "$here"/../../{CMakeLists.txt,LICENSE,cmake,include,src,tools,test,examples} cupool
cp -r "$here/consumer" consumer

configure_package() {
  "$cmake" -S cupool -B package -DCUPOOL_BUILD_{TOOLS,TESTS,EXAMPLES}=OFF "$@"
}

# The sources are deleted and the package is moved before use: it must stand alone and be relocatable.
case $way in
  install)
    # On a machine that lacks the libraries of cupool-replay, the rest installs.
    configure_package -DCUPOOL_BUILD_TOOLS=ON -DCMAKE_DISABLE_FIND_PACKAGE_CLI11=ON 2> log || fail "$(cat log)"
    grep -q 'cupool-replay and its tests are left out' log || fail "nothing says that cupool-replay is left out"
    "$cmake" --install package --prefix staged
    mv staged prefix
    rm -rf cupool package
    options=(-DCMAKE_PREFIX_PATH="$work/prefix" -DWANTED_VERSION="$version" -DBUILD_SHARED_LIBS=ON
      -DCMAKE_CXX_FLAGS="${CXXFLAGS:-} -Wconversion -Wsign-conversion -Werror")
    wanted_type=shared
    if "$cmake" -S consumer -B too-new "${options[@]}" -DWANTED_VERSION=99 > log 2>&1; then
      fail "version $version was accepted for version 99"
    fi
    grep -q "version: $version" log || fail "version 99 was refused for another reason: $(cat log)"
    ;;
  archive)
    configure_package
    "$cmake" --build package --target package
    tar -xzf "package/cupool-$version.tar.gz"
    rm -rf cupool package
    options=(-DCMAKE_PREFIX_PATH="$work/cupool-$version" -DWANTED_VERSION="$version")
    "$cmake" -S consumer -B only-cuda "${options[@]}" -DLANGUAGE=CUDA
    ;;
  subdirectory)
    options=(-DSOURCE_FOLDER="$work/cupool")
    ;;
  fetch)
    git -C cupool init --quiet --initial-branch=main
    git -C cupool add .
    git -C cupool -c user.name=cupool -c user.email=cupool@localhost commit --quiet --no-gpg-sign -m Snapshot
    options=(-DSOURCE_URL="file://$work/cupool" -DLANGUAGE=CUDA)
    ;;
  command-line)
    "$CUDACXX" -std=c++17 -Icupool/include consumer/compiled.cpp cupool/src/cupool.cpp -o program
    exec ./program
    ;;
  *) fail "unknown way: $way" ;;
esac

"$cmake" -S consumer -B build "${options[@]}"
"$cmake" --build build
build/consumer
build/compiled_consumer

[[ $(readelf --dynamic build/consumer) != *libcupool* ]] || fail "cupool::cupool is not static"
symbols=$(nm --demangle "$(find build -name compiled.cpp.o)")
grep -q ' U cupool::.*allocate_on_miss' <<< "$symbols" || fail "the miss is not left to the library"
! grep -E 'cupool::.*(pool_state|block_cache|export_link)' <<< "$symbols" || fail "more than the hit is inline"
linked=$(readelf --dynamic build/compiled_consumer)
[[ $linked == *"libcupool-consumer.so.${version%.*}]"* ]] && type=shared || type=static
[[ $type == "${wanted_type:-static}" ]] || fail "the compiled library is $type"
[[ $(readelf --dynamic build/consumer)$linked != *libcuda.so* ]] || fail "the consumer links the driver"
