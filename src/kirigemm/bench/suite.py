"""The shapes that kirigemm is measured on, as (m, n, k) of `x[m, k] @ w[n, k].T`."""

Shape = tuple[int, int, int]

# (n, k): Llama 3 8B's fused QKV, attention output, fused gate and up, and down; then Llama 3 70B's QKV and down.
WEIGHTS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336), (10240, 8192), (8192, 28672))
TOKENS = (1, 16, 64, 128, 256, 512, 2048, 8192)
SUITE: tuple[Shape, ...] = tuple((m, n, k) for n, k in WEIGHTS for m in TOKENS)

# Shapes unlike the suite's: cubes, small models' layers, ragged token counts, and a very long and a very short k.
OTHER_SHAPES: tuple[Shape, ...] = (
    *((size, size, size) for size in (256, 512, 1024, 2048, 4096, 8192)),
    (1024, 2304, 768),
    (1024, 768, 3072),
    (1500, 1280, 5120),
    (6304, 3072, 768),
    (333, 3584, 18944),
    (128, 128, 65536),
    (4096, 4096, 128),
)

REGIMES = ("decode", "mid", "large")


def regime(m: int) -> str:
    """Which of `REGIMES` a product of `m` tokens belongs to."""
    if m <= 128:
        return "decode"
    return "mid" if m <= 1024 else "large"
