"""Writes a file so that a reader sees the old one or all of the new one."""

import contextlib
import os
import stat
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A draft to write. Once it is on the disk, it takes the place and the permissions of the file at `path`."""
    target = path.resolve()  # a link stays a link
    if target.exists() and not target.is_file():
        raise OSError(f"Cannot write {target}: it is not a regular file.")
    # Process ids repeat among containers that share a folder, so the name is random.
    draft = target.with_name(f".kirigemm-{os.urandom(8).hex()}.tmp")
    try:
        draft.touch(exist_ok=False)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(target)) from None
    try:
        # Some versions of safetensors swap in a file that only its owner may read.
        mode = (target if target.exists() else draft).stat().st_mode
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        draft.chmod(stat.S_IMODE(mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
