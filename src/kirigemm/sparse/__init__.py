"""2:4 sparsity: prune a matrix, check it, compress it for the multiply, and store it."""

from kirigemm.sparse.matrix import SparseMatrix
from kirigemm.sparse.operations import check, compress, prune, to_dense

__all__ = ["SparseMatrix", "check", "compress", "prune", "to_dense"]
