"""2:4 sparsity: prune a matrix, check it, compress it for the multiply, and store it."""

from kirigemm.sparse.matrix import SparseMatrix
from kirigemm.sparse.operations import check, compress, prune, to_dense
from kirigemm.sparse.storage import load, save

__all__ = ["SparseMatrix", "check", "compress", "load", "prune", "save", "to_dense"]
