"""Prints the licences of the crates that a release links, which must travel with it.

Its argument is the release's target.
"""

import json
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

NOTICES = "LICEN", "NOTICE", "COPYRIGHT"


def cargo(arguments: str) -> str:
    return subprocess.check_output(["cargo", *arguments.split(), "--locked"], text=True)


def main(target: str) -> None:
    tree = cargo(f"tree --workspace --edges normal,no-proc-macro --prefix none --target {target}")
    linked = {" ".join(line.split()[:2]) for line in tree.splitlines()}
    metadata = json.loads(cargo(f"metadata --format-version 1 --filter-platform {target}"))
    crates_by_text = defaultdict(list)
    for package in metadata["packages"]:
        crate = f"{package['name']} v{package['version']}"
        if crate not in linked or package["source"] is None:
            continue
        files = sorted(Path(package["manifest_path"]).parent.iterdir())
        named = (file for file in files if file.name.upper().startswith(NOTICES))
        texts = [file.read_text(encoding="utf-8").strip() for file in named if file.is_file()]
        for text in texts or [f"{package['license']}; see {package['repository']}"]:
            crates_by_text[text].append(crate)
    for text, crates in crates_by_text.items():
        sys.stdout.buffer.write(f"==== {', '.join(crates)}\n\n{text}\n\n".encode())


if __name__ == "__main__":
    main(sys.argv[1])
