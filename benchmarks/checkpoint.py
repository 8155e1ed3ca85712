"""Run `kirigemm prune` on a language model: the command's memory, and the model's perplexity before and after.

python benchmarks/checkpoint.py MODEL_FOLDER TEXT_FILE    # needs torch and transformers; runs on the CPU
"""

import argparse
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.pytorch_utils import Conv1D

from kirigemm import sparse

WINDOW_TOKENS = 512
WINDOWS = 4
# The child reports its own peak: the one that wait4 gives starts from the size of this process.
PRUNE = """
import sys
from kirigemm.cli import main
status = main(sys.argv[1:])
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0], file=sys.stderr)
sys.exit(status)
"""


def prune(source: Path, target: Path, method: str) -> int:
    """Returns the command's peak resident memory in bytes."""
    command = [sys.executable, "-c", PRUNE, "prune", source, target, "--method", method]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return int(done.stderr.split()[-1]) * 1024


def windows_of(tokenizer: Callable[..., Any], files: list[Path], count: int) -> torch.Tensor:
    """The first tokens of the files, as `count` batches of one window."""
    words = [word for file in files for word in file.read_text().split()]  # line breaks and indents are not language
    tokens = tokenizer(" ".join(words), return_tensors="pt", verbose=False).input_ids[0]
    if len(tokens) < count * WINDOW_TOKENS:
        sys.exit(f"The text has {len(tokens)} tokens, and {count * WINDOW_TOKENS} are needed.")
    return tokens[: count * WINDOW_TOKENS].reshape(count, 1, WINDOW_TOKENS)


def perplexity(model: torch.nn.Module, windows: torch.Tensor) -> float:
    return math.exp(sum(model(window, labels=window).loss.item() for window in windows) / len(windows))


@torch.inference_mode()
def evaluate(folder: Path, text: Path) -> dict[str, float]:
    model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    if loading["missing_keys"]:
        sys.exit(f"{folder} lacks {loading['missing_keys']}.")
    score = perplexity(model, windows_of(AutoTokenizer.from_pretrained(folder), [text], WINDOWS))
    # The modules' types say which axis is the input, so this checks the command's reading of the names.
    weights = [module.weight for module in model.modules() if isinstance(module, torch.nn.Linear)]
    weights += [module.weight.T for module in model.modules() if isinstance(module, Conv1D)]
    sparse_layers = sum(sparse.check(weight.bfloat16()) for weight in weights)
    return {"perplexity": round(score, 1), "linear_layers": len(weights), "sparse_layers": sparse_layers}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    size_bytes = sum(path.stat().st_size for path in arguments.model.glob("*.safetensors"))
    results = {"dense": evaluate(arguments.model, arguments.text)}
    for method in ("strip", "tile"):
        with tempfile.TemporaryDirectory() as folder:
            peak_bytes = prune(arguments.model, Path(folder, method), method)
            memory = {"peak_bytes": peak_bytes, "peak_over_checkpoint": round(peak_bytes / size_bytes, 2)}
            results[method] = evaluate(Path(folder, method), arguments.text) | memory
    print(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
