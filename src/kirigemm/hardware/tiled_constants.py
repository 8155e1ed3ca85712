"""The fitted constants of the model of tiled kernels: the `[tiled]` table of a profile."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TiledConstants:
    pass
