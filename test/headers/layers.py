"""Holds the sources to the layers of docs/architecture.md."""

import os
import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ["base", "scopes", "driver", "heap", "order", "backing", "engine", "host", "checks", "pool"]
ENGINE_PARTS = ["core", "supply", "pages", "free"]
PYTHON_LAYERS = ["frameworks", "buffers", "torch", "bindings"]

PUBLIC = r"include/cupool/(ipc/)?\w+\.hpp"
VALUES = r"include/cupool/(checks|errors|properties|snapshot)\.hpp"
BASE = r"(include/cupool/detail|src)/base/.*"
HEAP = r"(include/cupool/detail|src)/heap/.*"
HIT = r"include/cupool/detail/hit/.*"
FACADE = r"src/engine/block_cache\.hpp"
CHECKER = r"src/checks/checker\.hpp"
PAGES = r"src/backing/page(_map)?\.hpp"
NAMES_BACKINGS = r"src/(backing/.*|pool/(creation|defaults)\.cpp)"
CLIENT = [PUBLIC, BASE, r".*/hit/null_stream\.hpp", r"src/(pool/access\.hpp|ipc/.*|driver/(?!table).*)"]


def included_by(path, text):
    """The files of the project that `text` includes, from the root."""
    found = [f"include/{name}" for name in re.findall("#include <(cupool/.*)>", text)]
    found += re.findall("#include <(src/.*)>", text)
    names = re.findall(r'#include "(\S*)"', text)
    return found + [os.path.normpath(Path(path).parent / name) for name in names]


def patterns_for(path):
    """What the file at `path`, from the root, may include."""
    if re.fullmatch(BASE, path):
        patterns = [BASE]
    elif re.fullmatch(HEAP, path):
        patterns = [BASE, HEAP]
    elif re.fullmatch(HIT, path):
        patterns = [BASE, HEAP, HIT]
    elif re.match(rf"include/cupool/detail/adapters/|{PUBLIC}", path):
        patterns = [".*"]
    elif layer := re.match(rf"src/({'|'.join(LAYERS)})/", path):
        hidden = {
            "pool": ["engine", "checks"],
            "host": ["engine", "scopes"],
            "checks": ["engine", "scopes"],
        }.get(layer[1], ["scopes"])
        below = [other for other in LAYERS[: LAYERS.index(layer[1])] if other not in hidden]
        patterns = [BASE, HEAP, HIT, VALUES, f"src/({'|'.join([*below, layer[1]])})/.*"]
        patterns += [FACADE, CHECKER, "include/.*"] if layer[1] == "pool" else []
        patterns += [FACADE] if layer[1] == "host" else []
        patterns += [r".*/scope_ref\.hpp"] if layer[1] == "scopes" else []
        if part := re.match(rf"src/engine/({'|'.join(ENGINE_PARTS)})/", path):
            reached = "|".join(ENGINE_PARTS[: ENGINE_PARTS.index(part[1]) + 1])
            inside = rf"src/engine/(({reached})/.*|terms\.hpp|tuning\.hpp)"
            patterns = [*(f"(?!src/engine/){pattern}" for pattern in patterns), inside]
    elif layer := re.match(rf"python/native/({'|'.join(PYTHON_LAYERS)})/", path):
        reached = "|".join(PYTHON_LAYERS[: PYTHON_LAYERS.index(layer[1]) + 1])
        patterns = [
            *CLIENT,
            PAGES,
            r"src/(order/ancestry|host/sleeper|host/overflow_pages|checks/checker|checks/stack)\.hpp",
            f"python/native/({reached})/.*",
        ]
    elif path.startswith("src/ipc/"):
        patterns = [*CLIENT, PAGES]
    elif path.startswith("tools/replay/"):
        patterns = [*CLIENT, "tools/replay/.*"]
    elif path.startswith("src/trace/"):
        patterns = [PUBLIC, BASE, "src/trace/.*"]
    else:
        patterns = [r"src/.*\.cpp"] if re.match(r"src/(parts/|cupool\.cpp)", path) else []
    # A program is built with only the first of these folders in reach.
    return [f"(?=include/){pattern}" for pattern in patterns] if path.startswith("include/") else patterns


def violations(path, text):
    patterns = patterns_for(path)
    found = [
        f"{path} includes {header}"
        for header in included_by(path, text)
        if not any(re.fullmatch(pattern, header) for pattern in patterns)
    ]
    code = re.sub(r'//.*|#include .*|"(\\.|[^"\\\n])*"', "", text)
    if not re.match(r"src/driver/|.*/hit/stream_query\.hpp", path):
        table = r"\b(?:the_)?(?:driver|sharing)\(\)|\bentry_point\b|\bcu[A-Z]\w+\("
        found += [f"{path} uses {use}" for use in re.findall(table, code)]
    if not re.match(r"src/(pool|host|engine)/|include/", path):
        insides = r"\b(?:pool_state|pool_front|block_cache|ref_of|state_of)\b"
        found += [f"{path} uses {use}" for use in re.findall(insides, code)]
    if path.startswith("src/") and not re.fullmatch(NAMES_BACKINGS, path):
        names = r"\bbacking::(?:driver_pool|pages|plain)\b|\b(?:paged|plain|device|driver_pool)_source\b"
        found += [f"{path} names the backing {use}" for use in re.findall(names, code)]
    return found


def files_in(*folders):
    return [str(file.relative_to(ROOT)) for folder in folders for file in (ROOT / folder).rglob("*.?pp")]


def reach(*paths):
    found = list(paths)
    for path in found:
        found += [name for name in included_by(path, (ROOT / path).read_text()) if name not in found]
    return set(found)


class Layers(unittest.TestCase):
    def test_the_sources_keep_to_their_layers(self):
        files = files_in("include", "src", "python/native", "tools/replay")
        assert len(files) > 100
        found = [v for file in files for v in violations(file, (ROOT / file).read_text())]
        assert not found, found

    def test_one_source_has_the_whole_library(self):
        assert {file for file in files_in("src") if file.endswith(".cpp")} <= reach("src/cupool.cpp")

    def test_one_header_has_all_but_thrust_and_rmm_and_each_of_those_has_it(self):
        everything, thrust, rmm = (f"include/cupool/{name}.hpp" for name in ("cupool", "thrust", "rmm"))
        left_out = set(files_in("include")) - reach(everything)
        assert {file for file in left_out if re.fullmatch(PUBLIC, file)} == {thrust, rmm}
        assert everything in reach(thrust) & reach(rmm)
        assert left_out <= reach(thrust, rmm), "what no public header needs belongs in src/"

    def test_each_kind_of_breach_is_noticed(self):
        for path, text in [
            ("include/cupool/a.hpp", "#include <src/base/mutex.hpp>"),
            ("include/cupool/detail/hit/a.hpp", '#include "../../../../src/base/mutex.hpp"'),
            ("src/heap/a.hpp", '#include "../driver/stream.hpp"'),
            ("src/order/a.hpp", '#include "../engine/tuning.hpp"'),
            ("src/pool/a.hpp", '#include "../engine/engine.hpp"'),
            ("src/engine/a.hpp", '#include "../scopes/scope.hpp"'),
            ("src/engine/a.hpp", '#include "../host/sleeper.hpp"'),
            ("src/host/a.hpp", '#include "../engine/engine.hpp"'),
            ("src/checks/a.hpp", '#include "../engine/block_cache.hpp"'),
            ("src/engine/a.hpp", '#include "../checks/checker.hpp"'),
            ("src/pool/a.hpp", '#include "../checks/quarantine.hpp"'),
            ("src/pool/a.hpp", "if (source.kind() == backing::plain) return;"),
            ("src/engine/supply/a.hpp", "const paged_source* pages;"),
            ("src/engine/supply/a.hpp", '#include "../engine.hpp"'),
            ("src/engine/core/a.hpp", '#include "../pages/plan.hpp"'),
            ("src/new/a.hpp", "#include <cupool/detail/base/abi.hpp>"),
            ("src/engine/a.hpp", "driver().event_query(event);"),
            ("src/ipc/a.hpp", '#include "../pool/pool_state.hpp"'),
            ("src/ipc/a.hpp", '#include "../../tools/replay/text.hpp"'),
            ("tools/replay/a.cpp", "cuCtxSynchronize();"),
            ("python/native/torch/a.hpp", "detail::state_of(pool)"),
            ("python/native/frameworks/a.hpp", '#include "../torch/streams.hpp"'),
            ("python/native/a.hpp", '#include "frameworks/blocking.hpp"'),
        ]:
            with self.subTest(text):
                assert len(violations(path, text)) == 1


if __name__ == "__main__":
    unittest.main()
