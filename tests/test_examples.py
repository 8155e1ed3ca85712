import subprocess
import sys
from pathlib import Path


def test_the_linear_example_runs():
    example = Path(__file__).parents[1] / "examples" / "linear.py"
    output = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert "2:4 on " in output
    assert "takes 56% of" in output
