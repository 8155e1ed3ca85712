"""Runs a script under compute-sanitizer, which watches kirigemm's kernels alone."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def output_if_clean(tool, script, *arguments):
    sanitizer = shutil.which("compute-sanitizer") or pytest.skip("needs compute-sanitizer, from the CUDA toolkit")
    options = [f"--tool={tool}", "--error-exitcode=1", "--kernel-name", "kns=kirigemm_", "--print-limit=10"]
    path = os.pathsep.join(filter(None, (str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH"))))
    command = [sanitizer, *options, sys.executable, script, *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": path})
    assert run.returncode == 0, run.stdout[:6000] + run.stderr[-2000:]
    return run.stdout
