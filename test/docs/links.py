"""Fails if a page of the manual, or a mention of one in the code, leads to no file or no heading."""

import re
import sys
from pathlib import Path

root = Path(sys.argv[1])
pages = [*root.glob("*.md"), *root.glob("docs/*.md"), *root.glob("benchmarks/*/*.md")]
folders = ("include", "src", "tools", "examples", "python/src", "python/native", "cmake", "ci")
code = [
    file for name in folders for file in (root / name).rglob("*") if file.is_file() and file.suffix != ".pyc"
]


def prose(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def leads_somewhere(base: Path, link: str) -> bool:
    name, _, anchor = link.partition("#")
    target = base.parent / name if name else base
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
    return anchor in (re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings)


links = [(page, page, link) for page in pages for link in re.findall(r"]\((?!http)([^)]+)\)", prose(page))]
for file in code:
    links += [
        (file, root / "x", link) for link in re.findall(r"docs/[\w-]+\.md(?:#[\w-]+)?", file.read_text())
    ]
broken = [f"{file}: {link}" for file, base, link in links if not leads_somewhere(base, link)]
sys.exit("\n".join(broken) if broken or not links else 0)
