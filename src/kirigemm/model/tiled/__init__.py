"""The model of plain tiled kernels, on any card."""

from kirigemm.model.tiled.ranking import Model

__all__ = ["Model"]
