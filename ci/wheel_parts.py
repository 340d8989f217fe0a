"""What ci/wheel adds to the wheel, beyond the package's own build."""

import argparse
import json
import os
import runpy
import shlex
import shutil
import types
from pathlib import Path

BUILD = Path(__file__).parents[1] / "python/src/cupool/_torch_build.py"


def compile_backend(output: Path, torch: Path) -> None:
    """As the package would at first use. `torch` need not be importable here."""
    build = types.SimpleNamespace(**runpy.run_path(str(BUILD)))
    version = types.SimpleNamespace(**runpy.run_path(str(torch / "version.py")))
    installed = types.SimpleNamespace(
        __file__=torch / "__init__.py", __version__=version.__version__, version=version
    )
    target = build.Target.of(installed)
    target.require_supported()
    flags = ["-Wall", "-Wextra", "-Werror", f"-ffile-prefix-map={torch}=torch"]
    flags += [f"-ffile-prefix-map={build.SOURCES}=cupool", *shlex.split(os.environ.get("LDFLAGS", ""))]
    output.mkdir(exist_ok=True)
    build.compile_backend(target, output / target.file_name(target.key()), tuple(flags))
    print(f"Compiled the backend for PyTorch {target.version}.")


def keep_licenses(prefix: Path) -> None:
    """Of the packages in a conda environment. Conda has them only in its cache."""
    for record in prefix.glob("conda-meta/*.json"):
        package = json.loads(record.read_text())
        source = Path(package["extracted_package_dir"], "info/licenses")
        shutil.copytree(source, prefix / "licenses" / package["name"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"backend": compile_backend, "licenses": keep_licenses}
    parser.add_argument("part", choices=parts)
    parser.add_argument("folders", type=Path, nargs="+")
    arguments = parser.parse_args()
    parts[arguments.part](*arguments.folders)
