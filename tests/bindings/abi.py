"""Compares the C interface with abi.txt: its functions, constants and struct layouts.

usage: abi.py LIBRARY COMPILER [--update]

A line may be added to abi.txt, and a struct that starts with its size may grow. Any other change
breaks programs that are already built.
"""

import difflib
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
INCLUDE = HERE.parents[1] / "bindings/c/include"


def output(*command):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


def fields(body):
    """Each name, with its declaration."""
    for declaration in re.sub(r"\{.*?\}", "", body).split(";")[:-1]:
        pointer = re.search(r"\(\*(\w+)\)", declaration)
        plain = re.findall(r"(\w+)(?:\[\d+\])?(?:,|$)", declaration)
        for name in [pointer[1]] if pointer else plain:
            yield (
                name,
                declaration.split(name)[0].strip() if len(plain) < 2 else declaration.split()[0],
            )


def layout_program(text):
    lines = []
    for body in re.findall(r"enum \{(.*?)\}", text):
        for name in re.findall(r"(?:^|,) ?(\w+)", body):
            lines.append(f'printf("{name} = %d\\n", {name});')
    for struct, body in re.findall(r"typedef struct (\w+) \{(.*?)\} \1;", text):
        lines.append(f'printf("{struct}: %zu bytes\\n", sizeof({struct}));')
        for name, kind in fields(body):
            place = f"offsetof({struct}, {name}), sizeof((({struct}*)0)->{name})"
            lines.append(f'printf("{struct}.{name}: {kind} at %zu, %zu bytes\\n", {place});')
    return "#include <kiln.h>\n#include <stdio.h>\nint main(void) {\n" + "\n".join(lines) + "\n}\n"


def main(library, compiler, update=None):
    text = "".join(path.read_text() for path in sorted(INCLUDE.rglob("*.h")))
    text = " ".join(re.sub(r"/\*.*?\*/|#[^\n]*", "", text, flags=re.S).split())
    functions = [line.replace("( ", "(") for line in re.findall(r"KILN_C_API (.*?;)", text)]
    declared = {re.search(r"(\w+)\(", line)[1] for line in functions}
    exported = set(re.findall(r" (kiln_\w+)", output("nm", "-D", "--defined-only", library)))
    if declared != exported:
        sys.exit(f"declared or exported, but not both: {sorted(declared ^ exported)}")

    with tempfile.TemporaryDirectory() as folder:
        source, program = Path(folder, "layout.c"), Path(folder, "layout")
        source.write_text(layout_program(text))
        strict = "-x", "c", "-std=c99", "-pedantic", "-Wall", "-Wextra", "-Wpadded", "-Werror"
        output(compiler, *strict, f"-I{INCLUDE}", source, "-o", program)
        found = functions + output(program).splitlines()

    pinned = HERE / "abi.txt"
    if update:
        pinned.write_text("\n".join(found) + "\n")
    if changes := list(difflib.unified_diff(pinned.read_text().splitlines(), found, lineterm="")):
        sys.exit("\n".join(changes))


if __name__ == "__main__":
    main(*sys.argv[1:])
