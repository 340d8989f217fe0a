"""Holds the sources to the layers of docs/architecture.md."""

import re
import unittest
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LAYERS = ["base", "driver", "heap", "order", "source", "cache", "pool"]
VALUES = ["errors.hpp", "properties.hpp", "snapshot.hpp"]
FACADE = ["detail/cache/block_cache.hpp"]
PUBLIC = r"(ipc/)?\w+\.hpp"
ACCESS = r"detail/pool/access\.hpp"
PAGES = r"detail/source/page_map\.hpp"


def patterns_for(path):
    """What the file at `path`, from the root, may include of cupool's. None if there is no rule."""
    inside = path.removeprefix("include/cupool/")
    if layer := re.match(rf"detail/({'|'.join(LAYERS)})/", inside):
        name = layer[1]
        if name in ("base", "heap"):
            return [f"detail/(base|{name})/.*"]
        below = [other for other in LAYERS[: LAYERS.index(name)] if other != "cache"]
        allowed = [f"detail/({'|'.join([*below, name])})/.*", *VALUES]
        return [*allowed, *FACADE, PUBLIC] if name == "pool" else allowed
    if re.match("(detail/)?ipc", inside) or path.startswith("tools/replay/"):
        return [PUBLIC, ACCESS, r"detail/(base|ipc)/.*", r"detail/driver/(?!table).*"]
    if path.startswith("python/native/"):
        return [PUBLIC, ACCESS, r"detail/(base|ipc)/.*", r"detail/driver/(?!table).*", PAGES]
    if inside.startswith(("detail/trace/", "detail/adapters/")):
        return [PUBLIC, "detail/(base|trace|adapters)/.*", r"detail/pool/stream_calls\.hpp"]
    if re.fullmatch(PUBLIC, inside):
        return [PUBLIC, r"detail/(base|pool|trace|adapters)/.*", r"detail/driver/(?!table).*"]
    return None if inside.startswith("compiled/") else []


def violations(path, text):
    found = []
    patterns = patterns_for(path)
    for header in re.findall(r"#include <cupool/(.*)>", text):
        if patterns is not None and not any(re.fullmatch(pattern, header) for pattern in patterns):
            found.append(f"{path} includes {header}")
    code = re.sub(r'//.*|#include .*|"(\\.|[^"\\\n])*"', "", text)
    if "/detail/driver/" not in path:
        table = r"\b(?:the_)?(?:driver|sharing)\(\)|\bentry_point\b|\bcu[A-Z]\w+\("
        found += [f"{path} uses {use}" for use in re.findall(table, code)]
    if not re.match(r"include/cupool/(detail/(pool|cache|adapters)/|\w+\.hpp)", path):
        insides = r"\b(?:pool_state|block_cache|interface_of|with_known_layout)\b"
        found += [f"{path} uses {use}" for use in re.findall(insides, code)]
    return found


class Layers(unittest.TestCase):
    def test_the_sources_keep_to_their_layers(self):
        folders = [ROOT / "include", ROOT / "python/native", ROOT / "tools/replay"]
        files = [file for folder in folders for file in folder.rglob("*.?pp")]
        assert len(files) > 100
        found = [v for file in files for v in violations(str(file.relative_to(ROOT)), file.read_text())]
        assert not found, found

    def test_the_compiled_library_has_every_definition(self):
        sources = "".join(file.read_text() for file in (ROOT / "include/cupool/compiled").iterdir())
        wanted = {str(file.relative_to(ROOT / "include")) for file in ROOT.glob("include/**/*.ipp")}
        assert set(re.findall("#include <(.*)>", sources)) == wanted

    def test_each_kind_of_breach_is_noticed(self):
        detail = "include/cupool/detail"
        for path, text in [
            (f"{detail}/heap/a.hpp", "#include <cupool/detail/driver/stream.hpp>"),
            (f"{detail}/order/a.hpp", "#include <cupool/detail/cache/tuning.hpp>"),
            (f"{detail}/pool/a.hpp", "#include <cupool/detail/cache/state.hpp>"),
            (f"{detail}/new/a.hpp", "#include <cupool/detail/base/abi.hpp>"),
            (f"{detail}/cache/a.hpp", "driver().event_query(event);"),
            (f"{detail}/ipc/a.hpp", "#include <cupool/detail/pool/pool_state.hpp>"),
            ("tools/replay/a.cpp", "cuCtxSynchronize();"),
            ("python/native/a.hpp", "detail::interface_of(pool)"),
        ]:
            with self.subTest(text):
                assert len(violations(path, text)) == 1


if __name__ == "__main__":
    unittest.main()
