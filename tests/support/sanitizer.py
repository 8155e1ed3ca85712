"""Runs a module of this folder under compute-sanitizer, which watches kirigemm's kernels alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def output_if_clean(tool, module, argument, **environment):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=kirigemm_", "--print-limit=10"]
    command = [sanitizer, *options, sys.executable, "-m", module.__name__, str(argument)]
    run = subprocess.run(
        command, capture_output=True, text=True, cwd=Path(__file__).parents[1], env=os.environ | environment
    )
    assert run.returncode == 0, run.stdout[:6000] + run.stderr[-2000:]
    return run.stdout
