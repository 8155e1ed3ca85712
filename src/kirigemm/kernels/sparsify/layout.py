"""The geometry of a compressed 2:4 matrix, which every reader and writer takes from here.

An [n, k] matrix is cut into blocks of 64 x 64, padded with zeros at the edges. Its bytes are
`uint8[k blocks, row blocks, BLOCK_BYTES]`; a block holds its kept values and then its metadata.
"""

BLOCK_ROWS = 64
BLOCK_COLUMNS = 64
VALUES_BYTES = 4096
METADATA_BYTES = 512
BLOCK_BYTES = VALUES_BYTES + METADATA_BYTES


def compressed_shape(n: int, k: int) -> tuple[int, int, int]:
    """The shape of the bytes that hold an [n, k] matrix."""
    return (-(-k // BLOCK_COLUMNS), -(-n // BLOCK_ROWS), BLOCK_BYTES)
