"""The manual's pages, and the examples in them."""

import re
import runpy
from pathlib import Path

import kirigemm as kg

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
# Their examples need a model or a kernel, or are checked further, by the tests of their own subject.
_TESTED_ELSEWHERE = {"cusparselt.md", "forecast.md", "gpus.md", "models.md", "origami.md", "portable.md", "torch.md"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGES[page].read_text(), re.DOTALL | re.MULTILINE)


WITH_PYTHON = [page for page in PAGES if page not in _TESTED_ELSEWHERE and blocks(page, "python")]


def run_python(page, device):
    """A page's blocks in order, in the current folder. They may take `kg`, `x` and `w` for granted."""
    import torch

    names = runpy.run_path(str(ROOT / "examples/own_kernel.py")) if page == "runtime.md" else {}
    x, w = (torch.randn(rows, 1024, device=device, dtype=torch.bfloat16) for rows in (16, 256))
    code = "\n".join(block for block in blocks(page, "python") if "AutoTokenizer" not in block)  # which needs a model
    exec(code.replace('"cuda"', f'"{device}"'), {"kg": kg, "x": x, "w": w, **names})
