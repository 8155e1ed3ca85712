"""The Hopper family's model."""

from kirigemm.model.hopper.ranking import best, explained, ranked

__all__ = ["best", "explained", "ranked"]
