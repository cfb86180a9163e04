#!/usr/bin/env python3
"""Fails if files of one of the given crates import each other, directly or through others,
or if a file of the shim imports from a floor above its own."""
import graphlib
import re
import sys
from pathlib import Path

Module = tuple[str, ...]
SHIM_FLOORS = ["sys", "driver", "tenant", "suspension", "memory", "compute", "hooks"]


def expand(tree: str) -> list[str]:
    """`a::{b, c::{d, e}}` as three paths."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        paths = ",".join(group[1] + part for part in group[2].split(",") if part)
        tree = tree[: group.start()] + paths + tree[group.end() :]
    return tree.split(",")


def imports(module: Module, source: str, modules: set[Module]) -> set[Module]:
    code = re.sub(r"//.*", "", source.split("#[cfg(test)]\nmod tests {")[0])
    used = [path for tree in re.findall(r"\buse ([^;]+);", code) for path in expand(re.sub(r" as \w+|\s", "", tree))]
    found = set()
    for path in used + re.findall(r"(?<!use )\b(?:crate|super)(?:::\w+)+", code):
        first, *rest = path.split("::")
        target = {"crate": (), "super": module[:-1]}.get(first, (*module, first)) + tuple(rest)
        while target not in modules:
            target = target[:-1]
        found.add(target)
    return found - {module}


def check_floors(graph: dict[Module, set[Module]], files: dict[Module, Path]) -> None:
    for module, used in graph.items():
        for other in used:
            if module and other and SHIM_FLOORS.index(other[0]) > SHIM_FLOORS.index(module[0]):
                sys.exit(f"{files[module]} imports {files[other]}, which is on a higher floor")


def check(crate: Path) -> None:
    files = {tuple(part for part in file.relative_to(crate / "src").with_suffix("").parts if part not in ("mod", "lib", "main")): file
             for file in (crate / "src").rglob("*.rs")}
    graph = {module: imports(module, file.read_text(), set(files)) for module, file in files.items()}
    if crate.name == "shim":
        check_floors(graph, files)
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        sys.exit("an import cycle: " + " <- ".join(str(files[module]) for module in error.args[1]))


for folder in sys.argv[1:]:
    check(Path(folder))
