"""Writes GGUF files with a real model's shapes and random weights. Their text means nothing."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from math import prod
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

from .presets import Preset
from .weights import Type, pieces, pool

# A file system takes one write to a file at a time, so a model is split into files that are written at once.
SHARD_BYTES = 1 << 30


class Tensor(NamedTuple):
    shape: tuple[int, ...]
    kind: Type

    def byte_shape(self) -> tuple[int, ...]:
        return gguf.quant_shape_to_byte_shape(self.shape, self.kind)


class Model(NamedTuple):
    preset: Preset
    # A ggml type, or the mix Q4_K_M.
    weights: str

    def tensors(self) -> dict[str, Tensor]:
        layout = self.preset.layout(self.preset.layers)
        tensors = {}
        for layer, shapes in enumerate([layout.outside_layers, *layout.layers], -1):
            for name, shape in shapes.items():
                prefix = f"blk.{layer}." if layer >= 0 else ""
                suffix = "" if "." in name or name in ("ssm_a", "ssm_d") else ".weight"
                tensors[prefix + name + suffix] = Tensor(shape, self.stored_type(name, shape, layer))
        return tensors

    def stored_type(self, name: str, shape: tuple[int, ...], layer: int) -> Type:
        """Roughly llama-quantize's choice."""
        if (
            len(shape) == 1
            or any(part in name for part in ("norm", "bias", "gate_inp", "conv1d", "ssm_d"))
            or name == "ssm_a"
        ):
            return Type.F32
        kind = Type.Q4_K if self.weights == "Q4_K_M" else gguf.GGMLQuantizationType[self.weights]
        if kind == Type.MXFP4 and "_exps" not in name:
            kind = Type.Q8_0
        elif (
            name == "output"
            and kind not in (Type.F16, Type.Q8_0)
            or self.weights == "Q4_K_M"
            and layer % 2 == 0
            and name in ("attn_v", "ffn_down", "ffn_down_exps")
        ):
            kind = Type.Q6_K
        if shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
            return {Type.Q4_K: Type.Q5_0, Type.Q5_K: Type.Q5_1, Type.Q6_K: Type.Q8_0}.get(kind, Type.IQ4_NL)
        return kind

    def size(self) -> int:
        return sum(prod(tensor.byte_shape()) for tensor in self.tensors().values())

    def shortened(self) -> "Model":
        """The fewest layers that need the same kernels."""
        return self._replace(preset=self.preset._replace(layers=self.preset.varied_layers))


Shards = dict[Path, dict[str, Tensor]]


def write_headers(model: Model, path: Path) -> Shards:
    layout, tensors = model.preset.layout(model.preset.layers), model.tensors()
    out = gguf.GGUFWriter(
        path, layout.architecture, split_max_size=SHARD_BYTES if model.size() > SHARD_BYTES else 0
    )
    out.add_name(f"{model.preset.title} with random weights")
    out.add_tokenizer_model("none")
    for key, value in (layout.metadata | {"block_count": len(layout.layers)}).items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        out.add_key_value(f"{layout.architecture}.{key}", value, kind)
    for name, tensor in tensors.items():
        shape = tensor.byte_shape()
        out.add_tensor_info(name, shape, np.dtype(np.uint8), prod(shape), raw_dtype=tensor.kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_ti_data_to_file()
    out.close()
    files = zip(out.format_shard_names(path), out.tensors, strict=True)
    return {file: {name: tensors[name] for name in names} for file, names in files}


def append_tensors(file: Path, tensors: dict[str, Tensor]) -> None:
    with file.open("ab") as out:
        for name, (shape, kind) in tensors.items():
            out.write(bytes(-out.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))
            for piece in pieces(name, shape, kind, np.random.default_rng(list(name.encode()))):
                out.write(piece.data)
        out.write(bytes(-out.tell() % gguf.GGUF_DEFAULT_ALIGNMENT))


def write(models: Iterable[Model], folder: Path) -> dict[Model, Path]:
    """Writes the models on every core, and returns the first file of each."""
    headers = {model: write_headers(model, folder / f"{index}.gguf") for index, model in enumerate(models)}
    shards = {file: tensors for files in headers.values() for file, tensors in files.items()}
    # Before the threads start, so that each pool is made once.
    for kind in {tensor.kind for tensors in shards.values() for tensor in tensors.values()}:
        pool(kind)
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(append_tensors, shards.keys(), shards.values()))
    return {model: next(iter(files)) for model, files in headers.items()}


def remove(folder: Path) -> None:
    """Empties the folder on every core, as freeing a large file takes about as long as reading it."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(Path.unlink, folder.iterdir()))
