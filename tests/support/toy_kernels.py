"""Kernels that exist only to be compiled."""

from kirigemm.launch import Source


def store(value: int = 1) -> Source:
    return Source("store", f'extern "C" __global__ void store(int* out) {{ *out = {value}; }}')


def slow(steps: int = 1000) -> Source:
    """Keeps the compiler busy for long enough that something else can happen meanwhile."""
    body = "".join(f"out[{step}] = out[{step + 1}] * out[{step * 7 % steps}];" for step in range(steps))
    return Source("slow", f'extern "C" __global__ void slow(float* out) {{ {body} }}')
