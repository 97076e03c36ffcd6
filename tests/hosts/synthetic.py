"""Writes small seeded models as GGUF files. Their text means nothing; their graphs are the real ones.

A file's name says what it holds: MODEL.TYPE.gguf, such as qwen3moe.q4_K.gguf, with one of ggml's type names.
A model has the same weights in every type. For most, prompts must be token numbers: the vocabulary spells no text.
"""

import argparse
import ctypes
from dataclasses import dataclass, field
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Type = gguf.GGMLQuantizationType
VOCABULARY = 256
EXPERTS, EXPERTS_USED = 8, 4
WINDOW = 16
LORA_RANK = 8
TAPS = 4


@dataclass(frozen=True)
class Recurrent:
    """The sizes of a recurrent layer, under GGUF's names. The rank is the number of heads, except in Mamba-1."""

    inner_size: int
    state_size: int
    time_step_rank: int
    group_count: int


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int = 2
    width: int = 256
    hidden: int = 256
    heads: int = 4
    kv_heads: int = 2
    head: int = 64
    outliers: bool = False
    # Whether its tokens are bytes, so that a prompt may be text.
    reads_text: bool = False
    # If this is set, the even layers are recurrent. A model without attention heads has no others.
    recurrent: Recurrent | None = None
    settings: dict[str, int | float | str | list[int]] = field(default_factory=dict)


EXPERT_SETTINGS = {
    "expert_count": EXPERTS,
    "expert_used_count": EXPERTS_USED,
    "expert_feed_forward_length": 256,
}
MODELS = {
    "llama": Model("llama"),
    "qwen2": Model("qwen2", heads=2, kv_heads=1, head=128),
    "qwen3": Model("qwen3", head=128),
    "qwen3moe": Model("qwen3moe", settings={**EXPERT_SETTINGS}),
    # Every sixth layer sees the whole context.
    "gemma3": Model(
        "gemma3",
        layers=6,
        heads=2,
        kv_heads=1,
        head=256,
        settings={
            "attention.sliding_window": WINDOW,
            "rope.scaling.type": "linear",
            "rope.scaling.factor": 8.0,
        },
    ),
    "phi3": Model(
        "phi3",
        width=384,
        kv_heads=4,
        head=96,
        settings={"rope.scaling.original_context_length": 128, "rope.scaling.attn_factor": 1.19},
    ),
    "gpt-oss": Model(
        "gpt-oss",
        settings={
            **EXPERT_SETTINGS,
            "attention.sliding_window": WINDOW,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": 32.0,
            "rope.scaling.original_context_length": 128,
        },
    ),
    "qwen35": Model(
        "qwen35",
        layers=3,
        recurrent=Recurrent(512, 128, 4, 2),
        settings={
            "full_attention_interval": 2,
            "rope.dimension_count": 32,
            "rope.dimension_sections": [6, 5, 5, 0],
        },
    ),
    "nemotron_h": Model(
        "nemotron_h",
        layers=3,
        hidden=0,
        recurrent=Recurrent(512, 128, 8, 2),
        settings={"attention.head_count_kv": [0, 2, 0], "attention.layer_norm_epsilon": 1e-5},
    ),
    "mamba": Model("mamba", hidden=0, heads=0, kv_heads=0, recurrent=Recurrent(512, 16, 256, 0)),
    "mamba2": Model("mamba2", hidden=0, heads=0, kv_heads=0, recurrent=Recurrent(512, 128, 8, 2)),
    "capped": Model(
        "gemma3", layers=6, settings={"attention.sliding_window": WINDOW, "final_logit_softcapping": 30.0}
    ),
    "outliers": Model("llama", hidden=512, outliers=True),
    # Three layers of Llama-3.2-1B, for timing.
    "wide": Model("llama", layers=3, width=2048, hidden=8192, heads=32, kv_heads=8),
    # No device attends with so large a head.
    "refused": Model("llama", heads=1, kv_heads=1, head=2048),
    "short": Model("llama", reads_text=True, settings={"context_length": 64}),
    "narrow": Model("llama", width=128, hidden=128, heads=2, kv_heads=1),
}


class Weights:
    """Draws tensors that keep activations near 1, under llama.cpp's names."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.random = np.random.default_rng(0)
        self.tensors: dict[str, Floats] = {}
        # As in trained models, the norms make a few channels far larger than the rest.
        self.gains = np.ones(model.width)
        if model.outliers:
            self.gains[self.random.choice(model.width, 4, replace=False)] = [8, 16, 24, 40]

    def add(self, name: str, shape: tuple[int, ...], spread: float, mean: float = 0) -> None:
        self.tensors[name] = self.random.normal(mean, spread, shape).astype(np.float32)

    def norm(self, name: str, width: int) -> None:
        self.add(f"{name}.weight", (width,), 0.1, 1)
        if width == self.model.width:
            self.tensors[f"{name}.weight"] *= self.gains / np.sqrt(np.mean(self.gains**2))

    def linear(self, name: str, *shape: int, bias: bool = False, gain: float = 1) -> None:
        self.add(f"{name}.weight", shape, gain / shape[-1] ** 0.5)
        if bias:
            self.add(f"{name}.bias", shape[:-1], 0.3)

    def attention(self, block: str) -> None:
        model, kind = self.model, self.model.architecture
        queries, keys = model.heads * model.head, model.kv_heads * model.head
        self.norm(f"{block}.attn_norm", model.width)
        outputs = {"qkv": queries + 2 * keys} if kind == "phi3" else {"q": queries, "k": keys, "v": keys}
        if kind == "qwen35":
            # Each query comes with a gate.
            outputs["q"] *= 2
        for name, count in outputs.items():
            self.linear(f"{block}.attn_{name}", count, model.width, bias=kind in ("qwen2", "gpt-oss"))
        self.linear(f"{block}.attn_output", model.width, queries, bias=kind == "gpt-oss")
        if kind in ("qwen3", "qwen3moe", "qwen35", "gemma3"):
            self.norm(f"{block}.attn_q_norm", model.head)
            self.norm(f"{block}.attn_k_norm", model.head)
        if kind in ("gemma3", "gpt-oss"):
            self.norm(f"{block}.post_attention_norm", model.width)
        if kind == "gpt-oss":
            self.add(f"{block}.attn_sinks.weight", (model.heads,), 1, 2)

    def rates(self, block: str, *shape: int) -> None:
        """A and the step's bias. A state fades within a few tokens in some heads, and over hundreds in others."""
        self.tensors[f"{block}.ssm_a"] = -np.exp(self.random.uniform(-5, 0, shape)).astype(np.float32)
        self.add(f"{block}.ssm_dt.bias", shape[:1], 0.5, -1)

    def delta_net(self, block: str, sizes: Recurrent) -> None:
        width, inner, heads = self.model.width, sizes.inner_size, sizes.time_step_rank
        channels = inner + 2 * sizes.group_count * sizes.state_size
        self.norm(f"{block}.attn_norm", width)
        outputs = {"attn_qkv": channels, "attn_gate": inner, "ssm_alpha": heads, "ssm_beta": heads}
        for name, count in outputs.items():
            self.linear(f"{block}.{name}", count, width)
        self.linear(f"{block}.ssm_conv1d", channels, TAPS)
        self.rates(block, heads)
        self.norm(f"{block}.ssm_norm", inner // heads)
        self.linear(f"{block}.ssm_out", width, inner)

    def mamba(self, block: str, sizes: Recurrent) -> None:
        width, inner, rank, groups = (
            self.model.width,
            sizes.inner_size,
            sizes.time_step_rank,
            sizes.group_count,
        )
        channels = inner + 2 * groups * sizes.state_size
        self.norm(f"{block}.attn_norm", width)
        self.linear(f"{block}.ssm_conv1d", channels, TAPS, bias=True)
        if self.model.architecture == "mamba":
            self.linear(f"{block}.ssm_in", 2 * inner, width)
            self.linear(f"{block}.ssm_x", rank + 2 * sizes.state_size, inner)
            self.linear(f"{block}.ssm_dt", inner, rank)
            self.rates(block, inner, sizes.state_size)
            self.add(f"{block}.ssm_d", (inner,), 0.1, 1)
        else:
            self.linear(f"{block}.ssm_in", inner + channels + rank, width)
            self.rates(block, rank, 1)
            self.add(f"{block}.ssm_d", (rank, 1), 0.1, 1)
            self.add(f"{block}.ssm_norm.weight", (groups, inner // groups), 0.1, 1)
        self.linear(f"{block}.ssm_out", width, inner)

    def feed_forward(self, block: str) -> None:
        kind, width, hidden = self.model.architecture, self.model.width, self.model.hidden
        bias = kind == "gpt-oss"
        if kind != "gpt-oss":
            self.norm(f"{block}.{'post_attention' if kind == 'qwen35' else 'ffn'}_norm", width)
        if kind == "gemma3":
            self.norm(f"{block}.post_ffw_norm", width)
        stack: tuple[int, ...] = ()
        if "expert_count" in self.model.settings:
            # A decided router gives the last expert that it picks little weight, so that a near tie for that
            # place, which rounding may settle either way, hardly moves the logits.
            self.linear(f"{block}.ffn_gate_inp", EXPERTS, width, bias=bias, gain=3)
            stack = (EXPERTS,)
        suffix = "_exps" if stack else ""
        for name, count in ({"up": 2 * hidden} if kind == "phi3" else {"gate": hidden, "up": hidden}).items():
            self.linear(f"{block}.ffn_{name}{suffix}", *stack, count, width, bias=bias)
        self.linear(f"{block}.ffn_down{suffix}", *stack, width, hidden, bias=bias)

    def whole(self) -> dict[str, Floats]:
        model = self.model
        self.add(
            "token_embd.weight", (VOCABULARY, model.width), 0.06 if model.architecture == "gemma3" else 1
        )
        for layer in range(model.layers):
            block = f"blk.{layer}"
            if not model.recurrent or (layer % 2 and model.heads):
                self.attention(block)
            elif model.architecture == "qwen35":
                self.delta_net(block, model.recurrent)
            else:
                self.mamba(block, model.recurrent)
            if model.hidden:
                self.feed_forward(block)
        self.norm("output_norm", model.width)
        self.linear("output", VOCABULARY, model.width, gain=2)
        if model.architecture == "phi3":
            self.add("rope_factors_long.weight", (model.head // 2,), 0.5, 4)
            self.add("rope_factors_short.weight", (model.head // 2,), 0.05, 1.2)
        return self.tensors

    def adapter(self) -> dict[str, Floats]:
        """A LoRA for every matrix of every layer, and for the output head."""
        base = Weights(self.model).whole()
        for name, values in base.items():
            if name.startswith(("blk.", "output")) and values.ndim == 2:
                self.add(f"{name}.lora_a", (LORA_RANK, values.shape[1]), values.shape[1] ** -0.5)
                self.add(f"{name}.lora_b", (values.shape[0], LORA_RANK), 0.2)
        return self.tensors


def quantize(ggml: ctypes.CDLL, values: Floats, kind: Type) -> NDArray[np.uint8]:
    """Uses ggml's own quantizer, as the gguf package cannot write K-quants."""
    blocks = np.empty(gguf.quant_shape_to_byte_shape(values.shape, kind), np.uint8)
    pointers = (ctypes.c_void_p(array.ctypes.data) for array in (values, blocks))
    start_and_shape = map(ctypes.c_int64, (0, values.size // values.shape[-1], values.shape[-1]))
    importance = np.ones(values.shape[-1], np.float32)
    needs_importance = ggml.ggml_quantize_requires_imatrix(kind.value) & 1
    weights = ctypes.c_void_p(importance.ctypes.data if needs_importance else None)
    ggml.ggml_quantize_chunk(kind.value, *pointers, *start_and_shape, weights)
    return blocks


def describe(out: gguf.GGUFWriter, model: Model) -> None:
    settings = {
        "block_count": model.layers,
        "context_length": 4096,
        "embedding_length": model.width,
        "feed_forward_length": model.hidden,
        "attention.head_count": model.heads,
        "attention.head_count_kv": model.kv_heads,
        "attention.key_length": model.head,
        "attention.value_length": model.head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 10000.0,
        **model.settings,
    }
    if model.recurrent:
        settings |= {f"ssm.{key}": size for key, size in vars(model.recurrent).items()}
        settings["ssm.conv_kernel"] = TAPS
    for key, value in settings.items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        out.add_key_value(f"{model.architecture}.{key}", value, kind)
    out.add_tokenizer_model("llama")
    spelt = range(3, VOCABULARY) if model.reads_text else [0x0A]
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in spelt)]
    kinds = [gguf.TokenType.UNKNOWN, *[gguf.TokenType.CONTROL] * 2, *[gguf.TokenType.BYTE] * len(spelt)]
    out.add_token_list(tokens + [f"▁w{index}" for index in range(len(tokens), VOCABULARY)])
    out.add_token_types(kinds + [gguf.TokenType.NORMAL] * (VOCABULARY - len(kinds)))


def write(ggml: ctypes.CDLL, file: Path) -> None:
    name, type_name = file.stem.split(".")
    model = MODELS[name]
    out = gguf.GGUFWriter(file, model.architecture)
    if type_name == "lora":
        out.add_type(gguf.GGUFType.ADAPTER)
        out.add_string(gguf.Keys.Adapter.TYPE, "lora")
        out.add_float32(gguf.Keys.Adapter.LORA_ALPHA, LORA_RANK)
        tensors, matrices = Weights(model).adapter(), Type.F16
    else:
        describe(out, model)
        tensors, matrices = Weights(model).whole(), gguf.GGMLQuantizationType[type_name.upper()]
    for tensor, values in tensors.items():
        stays_f32 = tensor.endswith(
            (".bias", "ffn_gate_inp.weight", "norm.weight", "conv1d.weight", "ssm_a", "ssm_d")
        )
        kind = matrices if values.ndim > 1 and not stays_f32 else Type.F32
        out.add_tensor(tensor, quantize(ggml, values, kind), raw_dtype=kind)
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.write_tensors_to_file()
    out.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, epilog=f"models: {', '.join(MODELS)}")
    parser.add_argument("ggml", help="the path of libggml-base")
    parser.add_argument("files", nargs="+", type=Path, help="the TYPE lora makes an adapter for the model")
    arguments = parser.parse_args()
    library = ctypes.CDLL(arguments.ggml)
    for path in arguments.files:
        write(library, path)
