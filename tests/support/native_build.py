"""Compiles the C and C++ that tests need, once for each state of the sources."""

import fcntl
import hashlib
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).parents[2]
_BUILT = ROOT / "build" / "tests"


def build(name: str, sources: Sequence[Path], *flags: str, headers: Sequence[Path] = ()) -> Path:
    """The program or library `name`. Its sources are compiled as one unit, which parses the standard headers once."""
    digest = hashlib.sha256("\0".join(flags).encode())
    for path in (*sources, *headers):
        digest.update(path.read_bytes())
    output = _BUILT / digest.hexdigest()[:16] / name
    output.parent.mkdir(parents=True, exist_ok=True)
    with (output.parent / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel test processes wait for one build
        if not output.exists():
            unit = "".join(f'#include "{source}"\n' for source in sources)
            partial = output.with_name("partial")
            command = [os.environ.get("CXX", "c++"), "-std=c++17", "-pthread", "-xc++", "-", "-xnone", *flags]
            done = subprocess.run([*command, "-o", partial], input=unit, text=True, capture_output=True)
            assert done.returncode == 0, done.stderr
            partial.rename(output)
    return output
