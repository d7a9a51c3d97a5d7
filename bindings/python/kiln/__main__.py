"""Hands over to the `kiln` program that the package carries."""

import os
import signal
import sys
from pathlib import Path


def main() -> None:
    program = Path(__file__).parent / "bin" / "kiln"
    if not program.is_file():
        sys.exit(f"kiln: this copy of the package was built without the program ({program})")
    # Python ignores it, and the program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execv(program, ["kiln", *sys.argv[1:]])


if __name__ == "__main__":
    main()
