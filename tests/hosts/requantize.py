"""Rewrites a Llama's GGUF file with its layers' matrices in another type, by ggml's own quantizer.

All else becomes F32, so that type gives the very weights that a quantized file holds. A width that is no multiple
of 256 is padded with idle heads and channels, so that every type fits and the model computes what it did.
"""

import argparse
import ctypes
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Type = gguf.GGMLQuantizationType
BLOCK = 256


def address(array: NDArray[Any]) -> ctypes.c_void_p:
    return ctypes.c_void_p(array.ctypes.data)


def decode(ggml: ctypes.CDLL, tensor: gguf.ReaderTensor) -> Floats:
    if tensor.tensor_type in (Type.F32, Type.F16):
        return np.asarray(tensor.data, np.float32)
    values = np.empty([int(size) for size in reversed(tensor.shape)], np.float32)
    ggml.ggml_type_name.restype = ctypes.c_char_p
    dequantize = getattr(ggml, f"dequantize_row_{ggml.ggml_type_name(tensor.tensor_type.value).decode()}")
    dequantize(address(tensor.data), address(values), ctypes.c_int64(values.size))
    return values


def encode(ggml: ctypes.CDLL, values: Floats, kind: Type) -> NDArray[np.uint8]:
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    importance = np.ones(values.shape[-1], np.float32)
    shape = map(ctypes.c_int64, (0, values.size // values.shape[-1], values.shape[-1]))
    ggml.ggml_quantize_chunk(kind.value, address(values), address(blocks), *shape, address(importance))
    return blocks


def rewrite(ggml: ctypes.CDLL, source: Path, target: Path, kind: Type, layers: int | None) -> None:
    reader, out = gguf.GGUFReader(source), gguf.GGUFWriter(target, "llama")
    fields = {key: field for key, field in reader.fields.items() if key.startswith(("llama.", "tokenizer."))}
    settings = {key: field.contents() for key, field in fields.items()}
    width, heads = settings["llama.embedding_length"], settings["llama.attention.head_count"]
    kv_width = width // heads * settings["llama.attention.head_count_kv"]
    padded = width + -width % BLOCK
    for key in ("embedding_length", "attention.head_count", "attention.head_count_kv"):
        settings[f"llama.{key}"] = settings[f"llama.{key}"] * padded // width
    # The zeros dilute the mean of the squares.
    settings["llama.attention.layer_norm_rms_epsilon"] *= width / padded
    kept = settings["llama.block_count"] = layers or settings["llama.block_count"]
    for key, field in fields.items():
        out.add_key_value(key, settings[key], *field.types)

    for tensor in reader.tensors:
        is_in_layer = tensor.name.startswith("blk.")
        if is_in_layer and int(tensor.name.split(".")[1]) >= kept:
            continue
        values = decode(ggml, tensor)
        gaps = [size * padded // width - size if size in (width, kv_width) else 0 for size in values.shape]
        values = np.pad(values, [(0, gap) for gap in gaps])
        if values.ndim == 1:
            values *= (width / padded) ** 0.5
        stored = kind if is_in_layer and values.ndim == 2 else Type.F32
        out.add_tensor(tensor.name, encode(ggml, values, stored), raw_dtype=stored)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ggml", help="the path of libggml-base")
    parser.add_argument("source", type=Path)
    parser.add_argument("target", type=Path)
    parser.add_argument("type", help="one of ggml's names")
    parser.add_argument("--layers", type=int, help="how many of the first layers to keep")
    given = parser.parse_args()
    wanted = gguf.GGMLQuantizationType[given.type.upper()]
    rewrite(ctypes.CDLL(given.ggml), given.source, given.target, wanted, given.layers)
