"""A structure of kernel parameters, said once for the device code and for the host that fills it."""

import struct
from collections.abc import Sequence
from typing import Any

_CODES = {"i64": "q", "u32": "I", "float": "f"}


class Struct:
    """A field is a type's name, another `Struct`, or either with a count."""

    def __init__(self, name: str, /, **fields: "str | Struct | tuple[str | Struct, int]") -> None:
        self.name = name
        self._counts = {field: kind[1] if isinstance(kind, tuple) else 0 for field, kind in fields.items()}
        self._blanks: dict[str, int | bytes] = {}
        codes, lines = "<", []
        for field, kind in fields.items():
            element, count = kind if isinstance(kind, tuple) else (kind, 0)
            code = f"{element.size_bytes}s" if isinstance(element, Struct) else _CODES[element]
            alignment_bytes = 8 if isinstance(element, Struct) else struct.calcsize(code)
            codes += "x" * (-struct.calcsize(codes) % alignment_bytes) + code * (count or 1)
            self._blanks[field] = b"" if isinstance(element, Struct) else 0
            lines.append(f"    {getattr(element, 'name', element)} {field}{f'[{count}]' * (count > 0)};\n")
        self._packer = struct.Struct(codes + "x" * (-struct.calcsize(codes) % 8))
        self.size_bytes: int = self._packer.size
        size_check = f"static_assert(sizeof({name}) == {self.size_bytes});"
        self.declaration = f"struct alignas(8) {name} {{\n{''.join(lines)}}};\n{size_check}"

    def pack(self, **values: float | bytes | Sequence[int | bytes]) -> bytes:
        """A nested structure is given as its bytes. An array that is given short is filled up with zeros."""
        flat: list[Any] = []
        for field, count in self._counts.items():
            value: Any = values[field]
            flat += [*value, *[self._blanks[field]] * (count - len(value))] if count else [value]
        return self._packer.pack(*flat)
