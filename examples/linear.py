"""One linear layer, dense and then 2:4 sparse. Without a GPU it takes the reference path on the CPU."""

import torch

import kirigemm as kg

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = torch.randn(16, 1024, dtype=torch.bfloat16, device=device)
w = torch.randn(2048, 1024, dtype=torch.bfloat16, device=device) / 32


def check(name, y, weight):
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(y.double(), exact, rtol=2**-7, atol=1e-3)
    print(f"{name} on {y.device}: {tuple(y.shape)}, within {(y - exact).abs().max():.4f} of float64")


check("dense", kg.linear(x, w), w)

pruned = kg.sparse.prune(w)  # keeps the larger two of every four weights
compressed = kg.sparse.compress(pruned)
check("2:4", kg.linear(x, compressed), pruned)
print(f"The compressed weight takes {compressed.nbytes / w.nbytes:.0%} of the dense one's bytes.")
