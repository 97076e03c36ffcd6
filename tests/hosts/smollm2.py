"""Writes SmolLM2-135M-Instruct, from Hugging Face, as f16.gguf, q8_0.gguf and q4_0.gguf in a folder."""

import argparse
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
Json = dict[str, Any]
Floats = NDArray[np.float32]


def download(name: str) -> bytes:
    return Path(hf_hub_download(MODEL, name)).read_bytes()


def bf16_tensors(checkpoint: bytes) -> Iterator[tuple[str, Floats]]:
    """Reads a safetensors file by hand, because numpy has no BF16."""
    data_start = 8 + int.from_bytes(checkpoint[:8], "little")
    for name, entry in json.loads(checkpoint[8:data_start]).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] != "BF16":
            raise ValueError(f"{name} is {entry['dtype']}, not BF16")
        start, end = entry["data_offsets"]
        bits = np.frombuffer(checkpoint, np.uint16, (end - start) // 2, data_start + start)
        yield name, (bits.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def llama_tensors(config: Json) -> Iterator[tuple[str, Floats]]:
    """The checkpoint's tensors, with llama.cpp's names and row order."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    rotated_heads = {"attn_q": config["num_attention_heads"], "attn_k": config["num_key_value_heads"]}
    for source, values in bf16_tensors(download("model.safetensors")):
        name = names.get_name(source, try_suffixes=(".weight",))
        if name is None:
            raise ValueError(f"llama.cpp has no tensor for {source}")
        if heads := rotated_heads.get(name.split(".")[-2]):
            # RoPE pairs the two halves of a head in the checkpoint, and neighbours in llama.cpp.
            values = values.reshape(heads, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        yield name, values


def describe_model(out: gguf.GGUFWriter, config: Json) -> None:
    out.add_name(MODEL)
    out.add_block_count(config["num_hidden_layers"])
    out.add_context_length(config["max_position_embeddings"])
    out.add_embedding_length(config["hidden_size"])
    out.add_feed_forward_length(config["intermediate_size"])
    out.add_head_count(config["num_attention_heads"])
    out.add_head_count_kv(config["num_key_value_heads"])
    out.add_layer_norm_rms_eps(config["rms_norm_eps"])
    out.add_rope_freq_base(config["rope_theta"])
    out.add_bos_token_id(config["bos_token_id"])
    out.add_eos_token_id(config["eos_token_id"])


def describe_tokenizer(out: gguf.GGUFWriter, tokenizer: Json) -> None:
    vocabulary = tokenizer["model"]["vocab"]
    kinds = [gguf.TokenType.NORMAL] * len(vocabulary)
    for token in tokenizer["added_tokens"]:
        kinds[token["id"]] = gguf.TokenType.CONTROL
    out.add_tokenizer_model("gpt2")
    out.add_tokenizer_pre("smollm")
    out.add_token_list(sorted(vocabulary, key=vocabulary.get))
    out.add_token_types(kinds)
    out.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    out.add_add_bos_token(False)


def write(folder: Path, weights: gguf.GGMLQuantizationType) -> None:
    config = json.loads(download("config.json"))
    out = gguf.GGUFWriter(folder / f"{weights.name.lower()}.gguf", "llama")
    describe_model(out, config)
    describe_tokenizer(out, json.loads(download("tokenizer.json")))
    for name, values in llama_tensors(config):
        kind = weights if values.ndim == 2 else gguf.GGMLQuantizationType.F32
        if name == "token_embd.weight" and kind == gguf.GGMLQuantizationType.Q4_0:
            # It is the output layer too, which four bits would ruin in so small a model.
            kind = gguf.GGMLQuantizationType.Q8_0
        out.add_tensor(name, gguf.quantize(values, kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    destination = parser.parse_args().folder
    write(destination, gguf.GGMLQuantizationType.F16)
    write(destination, gguf.GGMLQuantizationType.Q8_0)
    write(destination, gguf.GGMLQuantizationType.Q4_0)
