"""How the time and memory of reading a log grow with its length."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LINE = (
    "hipblaslt-bench --api_method c -m 5120 -n {tokens} -k 3200 --lda 3200 --ldb 3200 --ldc 5120 --ldd 5120 "
    "--alpha 1.000000 --beta 0.000000 --transA T --transB N --batch_count 1 --a_type bf16_r --b_type bf16_r "
    "--c_type bf16_r --d_type bf16_r --scale_type f32_r --compute_type f32_r\n"
)
DISTINCT = 1000
TURNS = 3
# A process of its own for each turn, so that the peak memory is that turn's.
MEASURE = """
import resource, sys, time
from kirigemm.workloads import forecast
start_s = time.process_time()
forecast(sys.argv[1], "h200")
print(time.process_time() - start_s, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)
"""


def measure(lines: int) -> tuple[float, float]:
    """The median CPU seconds and peak MiB of a forecast."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bench.log")
        with path.open("w") as file:
            file.writelines(LINE.format(tokens=1 + index % DISTINCT) for index in range(lines))
        turns = [subprocess.check_output([sys.executable, "-c", MEASURE, path]).split() for _ in range(TURNS)]
    time_s, memory_mib = (statistics.median(map(float, column)) for column in zip(*turns, strict=True))
    print(f"{lines:>9,} lines: {time_s:6.2f} s, {memory_mib:5.1f} MiB")
    return time_s, memory_mib


if __name__ == "__main__":
    short, long = measure(100_000), measure(1_000_000)
    print(f"Ten times the lines: {long[0] / short[0]:.1f} times the time, {long[1] / short[1]:.2f} times the memory")
