"""Runs clang-tidy on the engine and its bindings: `tidy.py BUILD_FOLDER JOBS`."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

build, jobs = Path(sys.argv[1]).resolve(), int(sys.argv[2])


def is_checked(path: Path) -> bool:
    """Only our own code, and not the CUDA back end: clang-tidy cannot parse current CUDA headers."""
    for root in (build, Path.cwd()):
        if path.is_relative_to(root):
            parts = path.relative_to(root).parts
            return parts[0] in ("src", "python") and not {"cuda", "nanobind-static.dir"} & set(parts)
    return False


def tidy(arguments: list[str | Path]) -> int:
    return subprocess.call(["clang-tidy", "-p", build, "--quiet", "--config-file=.clang-tidy", *arguments])


units = [Path(entry["file"]) for entry in json.loads((build / "compile_commands.json").read_text())]
runs: list[list[str | Path]] = [[unit] for unit in units if is_checked(unit)]
# This one check does not look into the files that a unity build includes.
runs += [
    ["--checks=-*,misc-unused-using-decls", source]
    for source in Path("src").resolve().rglob("*.cpp")
    if is_checked(source) and re.search(r"^ *using [\w:]+;", source.read_text(), re.MULTILINE)
]
with ThreadPoolExecutor(jobs) as pool:
    sys.exit(any(list(pool.map(tidy, runs))))
