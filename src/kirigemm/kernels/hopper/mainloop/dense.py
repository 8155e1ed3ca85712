"""In the dense format both operands are plain, and either may be wgmma's A."""

from collections.abc import Iterator
from functools import cached_property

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
        menu = _PROMOTING_MENU if promotes(kind) else _GROUPED_MENU if kind.grouped else _MENU
        return tiles_on(menu if swap or not kind.grouped else {}, kind, swap)

    @property
    def is_ranked(self) -> bool:
        is_outdone = (self.tile.rows, self.tile.columns) in _OUTDONE and not (self.promotes or self.kind.grouped)
        return super().is_ranked and not is_outdone

    @cached_property
    def cuts_block(self) -> bool:
        return not (self.promotes or self.kind.grouped)

    @property
    def sliced_menu(self) -> Menu:
        return super().sliced_menu if self.promotes else {64: (16, 32, 64, 96), 128: (80, 192, 224), 192: (192,)}
