"""Breaks the headers in one way at a time, and shows which simulated tests notice."""

import argparse
import os
import shutil
import subprocess
import sys
import tomllib
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
HEADERS = ROOT / "include" / "cupool"
# The files of the PyTorch backend's engine are named from the root, and have tests of their own.
ENGINE = "python/native"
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
SWITCH = "CUPOOL_PLANTED_FAULT"
SWITCH_CODE = f"""#ifndef {SWITCH}
#define {SWITCH}
#include <cstdlib>
inline int cupool_planted_fault() noexcept {{
  static const int number = std::getenv("{SWITCH}") ? std::atoi(std::getenv("{SWITCH}")) : -1;
  return number;
}}
#endif
"""


def in_engine(fault: dict) -> bool:
    return fault["file"].startswith(ENGINE)


def suite_of(fault: dict) -> str:
    return fault.get("suite", "torch" if in_engine(fault) else "core")


def misfits(faults: list[dict]) -> list[str]:
    return [
        f"{fault['name']}: {fault['file']} does not contain this exactly once: {fault['old']}"
        for fault in faults
        if ((ROOT if in_engine(fault) else HEADERS) / fault["file"]).read_text().count(fault["old"]) != 1
    ]


def switched(fault: dict, number: int) -> dict:
    """The fault, in force only where the environment has its number."""
    on, old, new = f"::cupool_planted_fault() == {number}", fault["old"], fault["new"]
    if old.endswith(";"):
        return fault | {"new": f"{{ if ({on}) {{ {new} }} else {{ {old} }} }}"}
    return fault | {"new": f"({on} ? ({new}) : ({old}))"}


def plant(faults: list[dict], build: Path, preamble: str = "") -> None:
    copy = build / "faulty" / "cupool"
    shutil.copytree(HEADERS, copy, copy_function=shutil.copyfile, dirs_exist_ok=True)
    shutil.copytree(ROOT / ENGINE, copy / ENGINE, copy_function=shutil.copyfile, dirs_exist_ok=True)
    for fault in faults:
        header = copy / fault["file"]
        text = header.read_text()
        if text.count(fault["old"]) != 1:
            sys.exit(f"{fault['name']}: overlaps another fault of the sample")
        header.write_text(preamble + text.replace(fault["old"], fault["new"]))
    suites = {suite_of(fault) for fault in faults}
    targets = [f"{name}_faulty" for name in suites | ({"scenario"} if "core" in suites else set())]
    command = ["cmake", "--build", str(build), "--target", *targets]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    if built.returncode != 0:
        sys.exit(built.stdout + built.stderr)


def fails(command: list[str]) -> bool:
    try:
        return subprocess.run(command, capture_output=True, timeout=30, check=False).returncode not in (0, 4)
    except subprocess.TimeoutExpired:
        return True


def test_commands(build: Path, fault: dict) -> dict[str, list[str]]:
    suite = str(build / "bin" / f"{suite_of(fault)}_faulty")
    listing = [suite, "--list-tests", "--verbosity", "quiet", *([] if fault.get("slow") else ["~[slow]"])]
    names = subprocess.check_output(listing, text=True).splitlines()
    commands = {name: [suite, "--abort", name.replace(",", r"\,")] for name in names}
    scenarios = SCENARIOS if suite_of(fault) == "core" else []
    return commands | {f"scenario {s}": [str(build / "bin" / "scenario_faulty"), s] for s in scenarios}


def catchers(fault: dict, build: Path) -> Iterator[str]:
    """The tests that may count as catching the fault, and do."""
    commands = test_commands(build, fault)
    # A property test that passes takes long, so the one on the fault's own backing goes before the others.
    own = f"{PROPERTY_TEST} on {fault['name'].partition(':')[0]}"
    for name in sorted(commands, key=lambda name: (name.startswith(PROPERTY_TEST), not name.startswith(own))):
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

    if args.quick:  # One build serves the whole sample.
        plant([switched(fault, number) for number, fault in enumerate(faults)], args.build, SWITCH_CODE)
    missed = 0
    for number, fault in enumerate(faults):
        if args.quick:
            os.environ[SWITCH] = str(number)
        else:
            plant([fault], args.build)
        failing = list(islice(catchers(fault, args.build), None if args.every_test else 1))
        print(f"{'caught' if failing else 'MISSED'}: {fault['name']}", *failing, sep="\n  by ", flush=True)
        missed += not failing
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main())
