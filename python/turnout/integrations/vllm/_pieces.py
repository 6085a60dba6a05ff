"""Layers that vLLM's loaders cannot fill: heads, embeddings, and projections of mixed formats.

Each suffix is one parameter of bytes, in which the pieces' tensors follow each other.
"""

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import LinearMethodBase

from turnout import _core
from turnout.integrations.vllm import _engine
from turnout.integrations.vllm._linear import PackedLinear, keep_to_method
from turnout.integrations.vllm._source import Source, as_matrix, naming
from turnout.integrations.vllm._staging import Arrivals, Staging, aligned, check_dtype


@dataclass(frozen=True)
class Piece:
    """A rank's rows of one of the checkpoint's modules."""

    source: Source
    rows: range
    columns: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), self.columns


class PieceLoader:
    """`pieces` are keyed by vLLM's shard ids, and `nbytes` is the size of what replaces them.

    The parameter called `weight` has the type `shown`, whatever its bytes mean.
    """

    def __init__(
        self,
        layer: Any,
        name: str,
        pieces: Mapping[Hashable, Piece],
        nbytes: int,
        shown: torch.dtype,
    ) -> None:
        self._name, self._pieces = name, pieces
        self._declared = {key: piece.source.tensors(piece.shape) for key, piece in pieces.items()}
        self._spans: dict[str, dict[Hashable, slice]] = {}
        flat: dict[str, dict[str, Any]] = {}
        for key, piece in pieces.items():
            piece.source.check_slice(piece.shape, rows=[piece.rows.start], columns=())
            for suffix, tensor in self._declared[key].items():
                unit = shown if suffix == "weight" else torch.uint8
                empty = {"dtype": str(unit).removeprefix("torch."), "shape": [0], "required": False}
                entry = flat.setdefault(suffix, empty)
                if tensor["required"]:
                    size = math.prod(tensor["shape"]) * getattr(torch, tensor["dtype"]).itemsize
                    size //= unit.itemsize
                    (start,) = entry["shape"]
                    self._spans.setdefault(suffix, {})[key] = slice(start, start + size)
                    entry.update(shape=[start + size], required=True)
        self.arrivals = Arrivals(name)
        self.staging = Staging("", nbytes, flat, on_meta=False)
        self.staging.register(layer, self._parameter)

    def _parameter(self, suffix: str, _: object, data: Tensor) -> torch.nn.Parameter:
        def load_piece(param: Tensor, loaded_weight: Tensor, loaded_shard_id: Any = None) -> None:
            self._load(suffix, param, loaded_weight, loaded_shard_id)

        param = torch.nn.Parameter(data, requires_grad=False)
        vars(param)["weight_loader"] = load_piece
        return param

    def _load(self, suffix: str, param: Tensor, given: Tensor, key: Hashable) -> None:
        self.arrivals.check_open(suffix, param)
        if (tensor := self._declared.get(key, {}).get(suffix)) is None:
            raise ValueError(
                f"Turnout cannot load {self._name}: by the checkpoint's quantization_config, "
                f"its part {key!r} has no {suffix}"
            )
        if not tensor["required"]:
            return
        piece, dtype = self._pieces[key], getattr(torch, tensor["dtype"])
        name, given = f"{piece.source.module}.{suffix}", as_matrix(given)
        check_dtype(name, dtype, given)
        if (axis := tensor["output_dim"]) is not None:
            start = piece.rows.start // tensor["block"][0]
            given = given[(slice(None),) * axis + (slice(start, start + tensor["shape"][axis]),)]
        if given.numel() != math.prod(tensor["shape"]):
            raise ValueError(
                f"Turnout cannot load {name}: this rank's part has shape {list(given.shape)}, but "
                f"by the checkpoint's quantization_config it must be {list(tensor['shape'])}"
            )
        param.data[self._spans[suffix][key]].copy_(given.to(dtype).reshape(-1).view(param.dtype))
        self.arrivals.add(suffix, param, [key])

    def finish(self, layer: Any, may_be_empty: bool) -> dict[Hashable, dict[str, Tensor]]:
        """Each piece's tensors."""
        result: dict[Hashable, dict[str, Tensor]] = {}
        if may_be_empty and not self.arrivals:
            return result
        self.arrivals.finish({suffix: len(spans) for suffix, spans in self._spans.items()})
        for suffix, flat in self.staging.tensors(layer).items():
            for key, span in self._spans[suffix].items():
                tensor = self._declared[key][suffix]
                data = flat[span].clone() if span.start else flat[span]  # For its alignment.
                data = data.view(getattr(torch, tensor["dtype"])).view(tensor["shape"])
                result.setdefault(key, {})[suffix] = data
        return result


class _PiecewiseLinearMethod(LinearMethodBase):
    """One product for each piece."""

    def __init__(self, config: Any, name: str, sources: list[Source]) -> None:
        self._config, self._name, self._sources = config, name, sources

    def pieces(self, layer: Any, sizes: list[int], columns: int) -> dict[Hashable, Piece]:
        raise NotImplementedError

    def shown_dtype(self) -> torch.dtype:
        """The type that a model sees in the layer's `weight`."""
        return torch.uint8

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        *_: object,
        **__: object,
    ) -> None:
        columns, sizes = input_size_per_partition, output_partition_sizes
        with naming(self._name):
            self._pieces = self.pieces(layer, sizes, columns)
            self._places: dict[Hashable, tuple[_core.WeightLayout, slice]] = {}
            end = 0
            for (key, piece), rows in zip(self._pieces.items(), sizes, strict=True):
                layout = piece.source.layout((rows, columns))
                self._places[key] = layout, slice(end, end + layout.nbytes)
                end += aligned(layout.nbytes)
            self._loader = PieceLoader(layer, self._name, self._pieces, end, self.shown_dtype())
        memory = self._loader.staging.packed.data
        self._products = [
            (PackedLinear(self._config, layout.view(memory[span])), span.start, span.stop)
            for layout, span in self._places.values()
        ]

    def process_weights_after_loading(self, layer: Any) -> None:
        staging = self._loader.staging
        if staging.is_packed(layer):
            return
        with naming(self._name), staging.packing(layer, self.shown_dtype()) as memory:
            for key, tensors in self._loader.finish(layer, _engine.is_dummy(self._config)).items():
                piece, (layout, span) = self._pieces[key], self._places[key]
                piece.source.pack(layout, memory[span], tensors, [len(piece.rows)])
        keep_to_method(layer)
        for product, _, _ in self._products:
            product.prepare(layer.params_dtype)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if len(self._products) == 1:
            product, start, stop = self._products[0]
            return product(x, layer.packed[start:stop], bias)
        parts = [product(x, layer.packed[start:stop]) for product, start, stop in self._products]
        result = torch.cat(parts, -1)
        return result if bias is None else result + bias


class TurnoutMixedMethod(_PiecewiseLinearMethod):
    """Projections that vLLM merges, but that the checkpoint quantizes differently."""

    def pieces(self, layer: Any, sizes: list[int], columns: int) -> dict[Hashable, Piece]:
        if len(sizes) != len(self._sources):
            modules = " and ".join(source.module for source in self._sources)
            raise ValueError(f"{modules} are quantized differently, and hold several projections")
        ranks: dict[Hashable, int] = dict.fromkeys(range(len(sizes)), layer.tp_rank)
        if replicas := getattr(layer, "num_kv_head_replicas", None):
            ranks = {"q": layer.tp_rank} | dict.fromkeys("kv", layer.tp_rank // replicas)
        return {
            key: Piece(source, range(rank * rows, (rank + 1) * rows), columns)
            for (key, rank), source, rows in zip(ranks.items(), self._sources, sizes, strict=True)
        }


class TurnoutHeadMethod(_PiecewiseLinearMethod):
    def pieces(self, layer: Any, sizes: list[int], columns: int) -> dict[Hashable, Piece]:
        return {None: _vocabulary(layer, self._sources[0])}


class TurnoutEmbeddingMethod(TurnoutHeadMethod):
    """A packed table. As a product, it is the head that is tied to it."""

    def shown_dtype(self) -> torch.dtype:
        """Gemma rounds the factor of its embeddings to this type."""
        dtype: torch.dtype = self._config.model_config.dtype
        return dtype

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        super().create_weights(layer, *sizes, **options)
        if not hasattr(layer, "weight"):  # Some models tie their head by taking this.
            layer.weight = None

    def embedding(self, layer: Any, input_: Tensor) -> Tensor:
        ((product, start, stop),) = self._products
        return product.look_up(input_, layer.packed[start:stop], layer.params_dtype)


class TurnoutTiedHeadMethod(LinearMethodBase):
    """A head with no weight of its own."""

    def __init__(self, embedding: Any) -> None:
        self._embedding = embedding

    def create_weights(self, layer: Any, *_: object, **__: object) -> None:
        pass

    def tie_weights(self, layer: Any, embed_tokens: Any) -> Any:
        """A model may have several tables, as Gemma-4 does."""
        self._embedding = embed_tokens
        return layer

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        result: Tensor = self._embedding.quant_method.apply(self._embedding, x, bias)
        return result


def _vocabulary(layer: Any, source: Source) -> Piece:
    """The rows after a rank's share are padding, and stay zero."""
    shard = layer.shard_indices
    rows = range(shard.org_vocab_start_index, shard.org_vocab_end_index)
    return Piece(source, rows, layer.embedding_dim)
