"""A file as a stream of text: unpacked, decoded, and held to the limits."""

import codecs
import contextlib
import gzip
import io
import itertools
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from kirigemm.errors import FormatError, InputError, UnsupportedError

MAX_BYTES = 4 * 2**30
MAX_LINE_LENGTH = 2**20
MAX_EXPANSION = 500  # a log of one repeated line expands about 300 times, and gzip's own bound is about 1,030
MAX_DEPTH = 32
_FREE_EXPANSION_BYTES = 2**22
_CHUNK_BYTES = 2**16
_TOO_LARGE = f"It holds more than the limit of {MAX_BYTES // 2**30} GiB."
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # ahead of UTF-16's mark, with which it begins
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _as_windows_text(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("kirigemm.cp1252", _as_windows_text)


class Text:
    """`head` is for recognising the format. Then take `chunks` or `lines()`, once: both start from the top."""

    def __init__(self, chunks: Iterator[str]) -> None:
        self.head = next(chunks, "")
        self.chunks = itertools.chain([self.head], chunks)

    def lines(self) -> Iterator[str]:
        rest, number = "", 1
        for chunk in self.chunks:
            *lines, rest = (rest + chunk).split("\n")
            if len(lines[0] if lines else rest) > MAX_LINE_LENGTH:
                raise UnsupportedError(f"Line {number:,} is longer than the limit of {MAX_LINE_LENGTH:,} characters.")
            number += len(lines)
            yield from lines
        if rest:
            yield rest


@contextlib.contextmanager
def open_text(path: Path) -> Iterator[Text]:
    try:
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{error.strerror}.") from None
    with file:
        yield Text(_decoded(_unpacked(file)))


def at_line(line: int, error: InputError) -> InputError:
    return type(error)(f"Line {line:,}: {error}")


def _unpacked(file: io.BufferedReader) -> Iterator[bytes]:
    if os.fstat(file.fileno()).st_size > MAX_BYTES:
        raise UnsupportedError(_TOO_LARGE)
    if not file.peek(2).startswith(b"\x1f\x8b"):
        return _limited(file, file)
    if not file.seekable():
        raise UnsupportedError("Compressed input cannot come from a pipe. Unpack it with zcat.")
    # Unpacking is a hundred times as quick as parsing, so a pass of its own finds what is past a limit at once.
    for _ in _limited(gzip.GzipFile(fileobj=file), file):
        pass
    file.seek(0)
    return _limited(gzip.GzipFile(fileobj=file), file)


def _limited(stream: io.BufferedIOBase, file: io.BufferedReader) -> Iterator[bytes]:
    total_bytes = 0
    try:
        while chunk := stream.read(_CHUNK_BYTES):
            total_bytes += len(chunk)
            if total_bytes > MAX_BYTES:
                raise UnsupportedError(_TOO_LARGE)
            if stream is not file and total_bytes > max(_FREE_EXPANSION_BYTES, MAX_EXPANSION * file.tell()):
                raise UnsupportedError(f"It expands past the limit of {MAX_EXPANSION} times its size. Unpack it first.")
            yield chunk
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FormatError(f"The gzip data is damaged: {error}.") from None


def _decoded(chunks: Iterator[bytes]) -> Iterator[str]:
    first = next(chunks, b"")
    if first.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise FormatError("It is a workbook or a zip archive. Save the sheet as CSV, or unpack the archive.")
    encoding = next((name for mark, name in _MARKS.items() if first.startswith(mark)), "utf-8")
    if encoding == "utf-8" and b"\0" in first[:1024]:
        raise FormatError("It is not text in UTF-8, or in UTF-16 with a byte-order mark, plain or in gzip.")
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)("kirigemm.cp1252"), translate=True)
    for chunk in itertools.chain([first], chunks):
        yield decoder.decode(chunk).replace("\ufeff", "")  # files that were joined have marks in the middle too
    yield decoder.decode(b"", final=True)
