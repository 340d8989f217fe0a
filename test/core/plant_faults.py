"""Breaks the library in one way at a time, and shows which simulated tests notice.

A fault is caught by a test that passes without it and fails with it. A test that runs out of time has shown
neither.
"""

import argparse
import dataclasses
import enum
import os
import subprocess
import sys
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
COPIED = ["include", "src", "python/native"]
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
SKIPPED = 4  # Catch2's exit status.
# A test may take this many times as long as it does without the fault, and then some seconds.
PATIENCE, GRACE = 10, 30
LONGEST_TEST = 300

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
NO_FAULT = -1


class Outcome(enum.Enum):
    PASSED = enum.auto()
    FAILED = enum.auto()
    TIMED_OUT = enum.auto()


@dataclasses.dataclass
class Test:
    name: str
    command: list[str]
    seconds: float = 0  # Without a fault.

    def run(self, fault: int, timeout: float) -> Outcome:
        environment = os.environ | {SWITCH: str(fault)}
        quiet = subprocess.DEVNULL
        try:
            status = subprocess.call(
                self.command, env=environment, stdout=quiet, stderr=quiet, timeout=timeout
            )
        except subprocess.TimeoutExpired:
            return Outcome.TIMED_OUT
        return Outcome.PASSED if status in (0, SKIPPED) else Outcome.FAILED


def suite_of(fault: dict) -> str:
    return fault.get("suite", "torch" if fault["file"].startswith("python/") else "core")


def misfits(faults: list[dict]) -> list[str]:
    return [
        f"{fault['name']}: {fault['file']} does not contain this exactly once: {fault['old']}"
        for fault in faults
        if (ROOT / fault["file"]).read_text().count(fault["old"]) != 1
    ]


def span_of(fault: dict) -> range:
    start = (ROOT / fault["file"]).read_text().index(fault["old"])
    return range(start, start + len(fault["old"]))


def builds_for(faults: list[dict]) -> list[list[dict]]:
    """Faults share a build unless their texts overlap. In the first build, all can be switched off."""
    shared: list[list[dict]] = [[]]
    for fault in faults:
        if not fault.get("alone"):
            span = set(span_of(fault))
            for build in shared:
                if not any(span & set(span_of(other)) for other in build if other["file"] == fault["file"]):
                    build.append(fault)
                    break
            else:
                shared.append([fault])
    return shared + [[fault] for fault in faults if fault.get("alone")]


def replacement(fault: dict, number: int) -> str:
    """Unless the fault is `alone`, it is in force only where the environment has its number."""
    on, old, new = f"::cupool_planted_fault() == {number}", fault["old"], fault["new"]
    if fault.get("alone"):
        return new
    if old.endswith(";"):
        return f"{{ if ({on}) {{ {new} }} else {{ {old} }} }}"
    return f"({on} ? ({new}) : ({old}))"


def plant(faults: list[dict], suites: set[str], build: Path) -> None:
    texts = {file: file.read_text() for folder in COPIED for file in (ROOT / folder).rglob("*.?pp")}
    for number, fault in sorted(enumerate(faults), key=lambda entry: -span_of(entry[1]).start):
        text, span = texts[ROOT / fault["file"]], span_of(fault)
        texts[ROOT / fault["file"]] = text[: span.start] + replacement(fault, number) + text[span.stop :]
    for file in {ROOT / fault["file"] for fault in faults}:
        texts[file] = SWITCH_CODE + texts[file]
    for file, text in texts.items():
        copy = build / "faulty" / file.relative_to(ROOT)
        if not copy.exists() or copy.read_text() != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text)

    targets = [f"{name}_faulty" for name in suites | ({"scenario"} if "core" in suites else set())]
    command = ["cmake", "--build", str(build), "--target", *targets]
    built = subprocess.run(command, capture_output=True, text=True, check=False)
    if built.returncode != 0:
        sys.exit(built.stdout + built.stderr)


def tests_in(suite: str, build: Path) -> list[Test]:
    program = str(build / "bin" / f"{suite}_faulty")
    names = subprocess.check_output([program, "--list-tests", "--verbosity", "quiet"], text=True).splitlines()
    tests = [Test(name, [program, "--abort", name.replace(",", r"\,")]) for name in names]
    scenarios = SCENARIOS if suite == "core" else []
    return tests + [Test(f"scenario {s}", [str(build / "bin" / "scenario_faulty"), s]) for s in scenarios]


def may_catch(test: Test, fault: dict) -> bool:
    return test.name.startswith(PROPERTY_TEST) or not fault.get("property")


def passes_without_a_fault(test: Test) -> bool:
    start = time.monotonic()
    outcome = test.run(NO_FAULT, LONGEST_TEST)
    test.seconds = time.monotonic() - start
    return outcome is Outcome.PASSED


def try_fault(fault: dict, number: int, tests: list[Test], *, confirm: bool, every_test: bool) -> bool:
    """Prints the verdict. With `confirm`, a test that fails must also pass with the switch off."""
    # The quickest tests go first, after the property test on the fault's own backing.
    own = f"{PROPERTY_TEST} on {fault['name'].partition(':')[0]}"
    caught, notes = False, []
    for test in sorted(tests, key=lambda test: (not test.name.startswith(own), test.seconds)):
        timeout = PATIENCE * test.seconds + GRACE
        outcome = test.run(number, timeout)
        if outcome is Outcome.TIMED_OUT:
            notes.append(f"timed out, which is no catch: {test.name}")
        elif outcome is Outcome.FAILED:
            if confirm and test.run(NO_FAULT, timeout) is not Outcome.PASSED:
                notes.append(f"fails without the fault too: {test.name}")
                continue
            caught = True
            notes.append(f"by {test.name}")
            if not every_test:
                break
    print(
        "\n  ".join([f"{'caught' if caught else 'MISSED'}: {fault['name']}", *notes]) + "\n",
        end="",
        flush=True,
    )
    return caught


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="a configured build folder")
    parser.add_argument("only", nargs="*", help="parts of the names of the faults to plant")
    parser.add_argument("--quick", action="store_true", help="plant only a sample")
    parser.add_argument("--every-test", action="store_true", help="list all tests that catch each fault")
    parser.add_argument("--jobs", type=int, default=1)
    args = parser.parse_intermixed_args()

    faults = tomllib.loads((HERE / "faults.toml").read_text())["fault"]
    if stale := misfits(faults):
        sys.exit("\n".join(stale))
    faults = [fault for fault in faults if fault.get("quick") or not args.quick]
    faults = [fault for fault in faults if any(part in fault["name"] for part in args.only or [""])]
    if not faults:
        sys.exit(f"no fault has any of these in its name: {args.only}")

    builds = builds_for(faults)
    suites = set(map(suite_of, faults))
    plant(builds[0], suites, args.build)
    all_tests = {suite: tests_in(suite, args.build) for suite in suites}

    def tests_for(fault: dict) -> list[Test]:
        return [test for test in all_tests[suite_of(fault)] if may_catch(test, fault)]

    with ThreadPoolExecutor(args.jobs) as pool:
        needed = list({id(test): test for fault in faults for test in tests_for(fault)}.values())
        passed = pool.map(passes_without_a_fault, needed)
        if broken := [test.name for test, good in zip(needed, passed, strict=True) if not good]:
            sys.exit("\n  ".join(["Nothing can be shown, since these do not pass without a fault:", *broken]))
        print(f"{len(needed)} tests pass without a fault.", flush=True)

        caught = 0
        for group in filter(None, builds):
            plant(group, set(map(suite_of, group)), args.build)
            # A misplaced switch breaks the code even while it is off, and only the first build is cleared.
            options = {
                "confirm": group is not builds[0] and not group[0].get("alone"),
                "every_test": args.every_test,
            }
            tries = [
                pool.submit(try_fault, fault, number, tests_for(fault), **options)
                for number, fault in enumerate(group)
            ]
            caught += sum(one.result() for one in tries)
    print(f"{caught} of {len(faults)} faults were caught.")
    return 0 if caught == len(faults) else 1


if __name__ == "__main__":
    sys.exit(main())
