"""Apart from the other layers, since only a model that has a Conv1D should import transformers."""

from torch import Tensor
from transformers import pytorch_utils

from kirigemm.torch._layers import dense_product


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, on kirigemm's dense kernels. They read its [input, output] weight in place."""

    def forward(self, x: Tensor) -> Tensor:
        return dense_product(x, self.weight, self.bias, transposed=True)

    def __repr__(self) -> str:
        return f"kirigemm.{super().__repr__()}"
