"""In the dense format both operands are plain, and either may be wgmma's A."""

from collections.abc import Iterator
from functools import cached_property

from kirigemm.arithmetic import round_up
from kirigemm.kernels.hopper.mainloop.format import Format, Menu, promotes, tiles_on
from kirigemm.kernels.hopper.tile import Tile
from kirigemm.problem import Kind

_MENU: Menu = {
    64: (8, 16, 32, 48, 64, 80, 96, 112, 128),
    128: (16, 48, 80, 96, 112, 128, 144, 160, 192, 208, 224, 256),
    192: (128, 176, 192),
    256: (16, 96, 160),
}
_OUTDONE = ((128, 48), (256, 16), (256, 96))  # a neighbour is as fast on nearly every shape
_SLICED_MENU: Menu = {64: (16, 32, 64, 96), 128: (80, 192, 224), 192: (192,)}
# Where rows straddle cache lines, L2 limits a product, and a tile that fits it gains more. A model's layers are
# aligned, so these add nothing to what they compile.
_MISALIGNED_MENU: Menu = {64: (24, 56, 160), 128: (32, 64, 136, 176, 240), 192: (96, 112, 144, 160), 256: (112, 144)}
_MISALIGNED_SLICED_MENU: Menu = {64: (128,), 128: (32, 96, 128, 144, 256), 192: (96, 144), 256: (160,)}
# A group's rows are always B's, and they vary, so there are more widths and they are evenly spread.
_GROUPED_MENU: Menu = {
    64: (8, 16, 32, 64),
    128: (8, 16, 32, 48, 64, 96, 128, 160, 192, 256),
    192: (144, 176),
    256: (16, 48, 80, 96, 128, 144),
}
_PROMOTING_MENU: Menu = {
    64: (8, 16, 32, 48, 64, 96, 128),
    128: (16, 32, 48, 64, 80, 96, 112, 128, 160, 192),
    192: (64, 96),
    256: (16, 64, 96, 112, 128),
}


class Dense(Format):
    name = "dense"

    @staticmethod
    def takes(kind: Kind) -> bool:
        return True

    @classmethod
    def tiles(cls, kind: Kind, swap: bool) -> Iterator[Tile]:
        if kind.grouped and not swap:
            return iter(())
        menu = _PROMOTING_MENU if promotes(kind) else _GROUPED_MENU if kind.grouped else _MENU
        return tiles_on(_joined(menu, _MISALIGNED_MENU) if _has_misaligned_tiles(kind) else menu, kind, swap)

    @property
    def is_ranked(self) -> bool:
        is_outdone = (self.tile.rows, self.tile.columns) in _OUTDONE and not (self.promotes or self.kind.grouped)
        return super().is_ranked and not is_outdone

    @cached_property
    def loaded_columns(self) -> int:
        """Narrow boxes of a transposed B load slowly, so its last box may reach past the tile."""
        columns = self.tile.columns
        return round_up(columns, 32) if self.tile.transposed[1] and columns > 16 else columns

    @cached_property
    def cuts_block(self) -> bool:
        return not (self.promotes or self.kind.grouped)

    @property
    def sliced_menu(self) -> Menu:
        if self.promotes:
            return super().sliced_menu
        return _joined(_SLICED_MENU, _MISALIGNED_SLICED_MENU) if _has_misaligned_tiles(self.kind) else _SLICED_MENU

    def needs_misalignment(self, sliced: bool) -> bool:
        menu = _MISALIGNED_SLICED_MENU if sliced else _MISALIGNED_MENU
        return _has_misaligned_tiles(self.kind) and self.tile.columns in menu.get(self.tile.rows, ())


def _has_misaligned_tiles(kind: Kind) -> bool:
    return kind.x.bits == 16 and not kind.grouped


def _joined(one: Menu, other: Menu) -> Menu:
    return {rows: sorted((*one.get(rows, ()), *other.get(rows, ()))) for rows in {**one, **other}}
