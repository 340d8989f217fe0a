"""Writes one source for each header, so that together they show that every header stands alone.

A header that comes only after headers which it includes anyway sees just what it would see alone. So one
source checks a whole chain of them, and parses what they share once. That is the source of the chain's last
header, and those of the others stay empty.
"""

import argparse
import re
from pathlib import Path

from layers import ROOT, included_by


def leading_includes(header: str) -> list[str]:
    """What the header includes before any code or condition."""
    found = []
    for line in (ROOT / header).read_text().splitlines():
        if line and not line.startswith(("//", "#pragma once", "#include")):
            break
        found += included_by(header, line)
    return found


def reach(header: str) -> set[str]:
    found = leading_includes(header)
    for name in found:
        found += [other for other in leading_includes(name) if other not in found]
    return set(found)


def fewest_chains(headers: list[str]) -> dict[str, list[str]]:
    """Each chain by its last header. They come from a maximum matching of headers with ones they include."""
    below = {header: reach(header) for header in headers}
    headers = sorted(headers, key=lambda header: -len(below[header]))
    follower: dict[str, str] = {}

    def link(header: str, tried: set[str]) -> bool:
        for other in headers:
            if other in below[header] and header not in below[other] and other not in tried:
                tried.add(other)
                if other not in follower or link(follower[other], tried):
                    follower[other] = header
                    return True
        return False

    for header in headers:
        link(header, set())
    chains = [[header] for header in headers if header not in follower.values()]
    for chain in chains:
        while chain[-1] in follower:
            chain.append(follower[chain[-1]])
    return {chain[-1]: chain for chain in chains}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="where the sources go")
    parser.add_argument("headers", nargs="+", help="from the root")
    args = parser.parse_args()

    chains = fewest_chains(args.headers)
    for header in args.headers:
        source = args.folder / (re.sub(r"\W", "_", header) + ".cpp")
        text = "".join(f"#include <{name}>\n" for name in chains.get(header, []))
        if not source.exists() or source.read_text() != text:
            source.write_text(text)


if __name__ == "__main__":
    main()
