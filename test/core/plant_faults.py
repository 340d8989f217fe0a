"""Breaks the headers in one way at a time, and shows which simulated tests notice."""

import argparse
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

HERE = Path(__file__).resolve().parent
HEADERS = HERE.parent.parent / "include" / "cupool"
SCENARIOS = [
    "globals",
    "fork",
    "fork-from-worker",
    "reset",
    "reset-plain",
    "sticky-error",
    "first-call-in-capture",
    "thread-exit",
]
PROPERTY_TEST = "random programs"


def misfits(faults: list[dict]) -> list[str]:
    return [
        f"{fault['name']}: {fault['file']} does not contain this exactly once: {fault['old']}"
        for fault in faults
        if (HEADERS / fault["file"]).read_text().count(fault["old"]) != 1
    ]


def plant(fault: dict, build: Path) -> None:
    copy = build / "faulty" / "cupool"
    shutil.copytree(HEADERS, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    header = copy / fault["file"]
    header.write_text(header.read_text().replace(fault["old"], fault["new"]))
    command = ["cmake", "--build", str(build), "--target", "core_faulty", "scenario_faulty"]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    if built.returncode != 0:
        sys.exit(built.stdout + built.stderr)


def fails(command: list[str]) -> bool:
    try:
        return subprocess.run(command, capture_output=True, timeout=30, check=False).returncode not in (0, 4)
    except subprocess.TimeoutExpired:
        return True


def test_commands(build: Path, slow: bool) -> dict[str, list[str]]:
    suite = str(build / "bin" / "core_faulty")
    listing = [suite, "--list-tests", "--verbosity", "quiet", *([] if slow else ["~[slow]"])]
    names = subprocess.check_output(listing, text=True).splitlines()
    commands = {name: [suite, "--abort", name.replace(",", r"\,")] for name in names}
    return commands | {f"scenario {s}": [str(build / "bin" / "scenario_faulty"), s] for s in SCENARIOS}


def catchers(fault: dict, build: Path) -> Iterator[str]:
    """The tests that may count as catching the fault, and do."""
    commands = test_commands(build, fault.get("slow", False))
    for name in sorted(commands, key=lambda name: name.startswith(PROPERTY_TEST)):
        if (name.startswith(PROPERTY_TEST) or not fault.get("property")) and fails(commands[name]):
            yield name


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("only", nargs="*", help="parts of the names of the faults to plant")
    parser.add_argument("--quick", action="store_true", help="plant only a sample")
    parser.add_argument("--every-test", action="store_true", help="list all tests that catch each fault")
    args = parser.parse_args()

    faults = tomllib.loads((HERE / "faults.toml").read_text())["fault"]
    if stale := misfits(faults):
        sys.exit("\n".join(stale))
    faults = [fault for fault in faults if fault.get("quick") or not args.quick]
    faults = [fault for fault in faults if any(part in fault["name"] for part in args.only or [""])]
    if not faults:
        sys.exit(f"no fault has any of these in its name: {args.only}")

    missed = 0
    for fault in faults:
        plant(fault, args.build)
        failing = list(islice(catchers(fault, args.build), None if args.every_test else 1))
        print(f"{'caught' if failing else 'MISSED'}: {fault['name']}", *failing, sep="\n  by ", flush=True)
        missed += not failing
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
