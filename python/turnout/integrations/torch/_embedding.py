import torch
from torch import Tensor

from turnout import _core
from turnout.integrations.torch import _operators
from turnout.integrations.torch._weight import WeightModule

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Embedding(WeightModule):
    """Looks up rows, like `torch.nn.Embedding`, in a quantized table that stays packed.

    Args:
        weight: A `turnout.Weight` [rows, width], from `turnout.quantize` or `Checkpoint.weight`.
            The module starts on its device, and shares its memory.
        dtype: Of the result: bfloat16, float16 or float32. `.to(dtype)` changes it.

    `num_embeddings` and `embedding_dim` are the table's sizes. `state_dict()` is as for `Linear`.

    Example:
        table = Embedding(turnout.quantize(torch.randn(1000, 64), "w8"))
        y = table(torch.tensor([[1, 5, 999]]))  # bfloat16 [1, 3, 64]
    """

    _like: Tensor

    def __init__(self, weight: _core.Weight, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__(weight)
        if len(weight.shape) != 2 or dtype not in _DTYPES:
            raise ValueError(
                f"turnout.torch.Embedding: weight is {weight.shape} and dtype is {dtype}, but they "
                f"must be [rows, width] and one of {_DTYPES}"
            )
        self.num_embeddings, self.embedding_dim = weight.shape
        # An empty tensor, which `.to()` casts.
        like = torch.empty(0, dtype=dtype, device=weight.device)
        self.register_buffer("_like", like, persistent=False)

    def forward(self, ids: Tensor) -> Tensor:
        """Takes int32 or int64 ids [...] on the module's device, and returns [..., width].

        An id that is no row raises ValueError on the CPU, and gives a row of NaN on a GPU.
        """
        dtype = self._like.dtype
        if _operators.needs_dispatch(ids):
            rows: Tensor = _operators.embedding(
                ids, self._packed(), self._descriptor, self.embedding_dim, dtype
            )
            return rows
        return _core.embedding(ids, self._borrowed(), dtype)

    def extra_repr(self) -> str:
        """The sizes and the format, as `print(module)` shows them."""
        return f"{self.num_embeddings}, {self.embedding_dim}, format={self._settings}"

    def _shape(self) -> tuple[int, ...]:
        return self.num_embeddings, self.embedding_dim
