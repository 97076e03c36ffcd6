"""Writes small diffusion models with seeded weights, under the tensor names that stable-diffusion.cpp loads.

Each is as small as the host allows. It fixes the size of CLIP and of the VAE's encoder, and the widths
of those in LARGE, which take gigabytes.
"""

import argparse
import json
import math
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

HEAD = 128
WIDTH = 2 * HEAD
# What both text encoders give the transformers.
TEXT = 64
# Sixteen latent channels in patches of 2 x 2.
PATCH = 64
# Large tensors repeat after this many values. It is prime, so that no two rows are alike.
PERIOD = 100_003


class Scope:
    """Adds tensors under a common prefix."""

    def __init__(self, tensors: dict[str, NDArray[np.float16]], prefix: str = "") -> None:
        self.tensors = tensors
        self.prefix = prefix

    def __truediv__(self, name: str | int) -> "Scope":
        return Scope(self.tensors, f"{self.prefix}{name}.")

    def add(self, name: str, shape: tuple[int, ...], spread: float, mean: float = 0.0) -> None:
        name = self.prefix + name
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(
            mean, spread, min(math.prod(shape), PERIOD)
        )
        self.tensors[name] = np.resize(values.astype(np.float16), shape)

    def linear(
        self, name: str, inputs: int, outputs: int, bias: bool = True, taps: int | tuple[int, ...] = 0
    ) -> None:
        """With `taps`, a convolution: a square one, or one of that depth, height and width."""
        window = taps if isinstance(taps, tuple) else (taps, taps) if taps else ()
        shape = (outputs, inputs, *window)
        self.add(f"{name}.weight", shape, math.prod(shape[1:]) ** -0.5)
        if bias:
            self.add(f"{name}.bias", (outputs,), 0.1)

    def norm(self, name: str, width: int, bias: bool = False, weight: str = "weight") -> None:
        self.add(f"{name}.{weight}", (width,), 0.1, mean=1.0)
        if bias:
            self.add(f"{name}.bias", (width,), 0.1)


def z_image(model: Scope) -> None:
    hidden = 768
    model.norm("cap_embedder.0", TEXT)
    model.linear("cap_embedder.1", TEXT, WIDTH)
    model.linear("x_embedder", PATCH, WIDTH)
    model.linear("final_layer.linear", WIDTH, PATCH)
    for name in ["t_embedder.mlp.0", "t_embedder.mlp.2", "final_layer.adaLN_modulation.1"]:
        model.linear(name, WIDTH, WIDTH)
    for name in ["cap_pad_token", "x_pad_token"]:
        model.add(name, (WIDTH,), 1.0)
    for place in ["context_refiner.0", "noise_refiner.0", "layers.0", "layers.1"]:
        block = model / place
        if not place.startswith("context"):
            block.linear("adaLN_modulation.0", WIDTH, 4 * WIDTH)
        for name, inputs, outputs in [
            ("attention.qkv", WIDTH, 3 * WIDTH),
            ("attention.out", WIDTH, WIDTH),
            ("feed_forward.w1", WIDTH, hidden),
            ("feed_forward.w2", hidden, WIDTH),
            ("feed_forward.w3", WIDTH, hidden),
        ]:
            block.linear(name, inputs, outputs, bias=False)
        for index, part in enumerate("qk", start=1):
            block.norm(f"attention.{part}_norm", HEAD)
            block.norm(f"attention_norm{index}", WIDTH)
            block.norm(f"ffn_norm{index}", WIDTH)


def z_image_lora(model: Scope) -> None:
    for name, inputs, outputs in [("attention.qkv", WIDTH, 3 * WIDTH), ("feed_forward.w2", 768, WIDTH)]:
        for layer in range(2):
            branch = model / "diffusion_model.layers" / layer / name
            branch.linear("lora_A", inputs, 8, bias=False)
            branch.linear("lora_B", 8, outputs, bias=False)


def flux(model: Scope) -> None:
    def head_norms(scope: Scope) -> None:
        for part in ["query", "key"]:
            scope.norm(f"norm.{part}_norm", HEAD, weight="scale")

    model.linear("img_in", PATCH, WIDTH)
    model.linear("txt_in", TEXT, WIDTH)
    for name, inputs in [("time_in", 256), ("guidance_in", 256), ("vector_in", 768)]:
        model.linear(f"{name}.in_layer", inputs, WIDTH)
        model.linear(f"{name}.out_layer", WIDTH, WIDTH)
    double, single = model / "double_blocks.0", model / "single_blocks.0"
    for stream in ["img", "txt"]:
        head_norms(double / f"{stream}_attn")
        for name, inputs, outputs in [
            ("mod.lin", 1, 6),
            ("attn.qkv", 1, 3),
            ("attn.proj", 1, 1),
            ("mlp.0", 1, 4),
            ("mlp.2", 4, 1),
        ]:
            double.linear(f"{stream}_{name}", inputs * WIDTH, outputs * WIDTH)
    head_norms(single)
    single.linear("modulation.lin", WIDTH, 3 * WIDTH)
    single.linear("linear1", WIDTH, 7 * WIDTH)
    single.linear("linear2", 5 * WIDTH, WIDTH)
    model.linear("final_layer.adaLN_modulation.1", WIDTH, 2 * WIDTH)
    model.linear("final_layer.linear", WIDTH, PATCH)


def qwen3(model: Scope) -> None:
    model.add("model.embed_tokens.weight", (151_936, TEXT), 1.0)
    model.norm("model.norm", TEXT)
    for layer in range(2):
        block = model / "model.layers" / layer
        for name, heads in [("q", 32), ("k", 8), ("v", 8)]:
            block.linear(f"self_attn.{name}_proj", TEXT, heads * HEAD, bias=False)
        block.linear("self_attn.o_proj", 32 * HEAD, TEXT, bias=False)
        for name in ["gate", "up", "down"]:
            block.linear(f"mlp.{name}_proj", TEXT, TEXT, bias=False)
        for name in ["q", "k"]:
            block.norm(f"self_attn.{name}_norm", HEAD)
        for name in ["input", "post_attention"]:
            block.norm(f"{name}_layernorm", TEXT)


def t5(model: Scope, tokens: int = 32_128, width: int = TEXT, layers: int = 2) -> None:
    model.add("shared.weight", (tokens, width), 1.0)
    model.norm("encoder.final_layer_norm", width)
    model.add("encoder.block.0.layer.0.SelfAttention.relative_attention_bias.weight", (32, 2), 1.0)
    for layer in range(layers):
        attention, dense = (model / f"encoder.block.{layer}.layer" / part for part in range(2))
        for name in "qkv":
            # T5 does not scale its scores, so its weights must.
            attention.add(f"SelfAttention.{name}.weight", (128, width), 0.4 * width**-0.5)
        attention.linear("SelfAttention.o", 128, width, bias=False)
        for name, inputs, outputs in [("wi_0", width, TEXT), ("wi_1", width, TEXT), ("wo", TEXT, width)]:
            dense.linear(f"DenseReluDense.{name}", inputs, outputs, bias=False)
        for part in [attention, dense]:
            part.norm("layer_norm", width)


def clip(model: Scope, width: int = 768, layers: int = 12) -> None:
    text = model / "text_model"
    text.add("embeddings.token_embedding.weight", (49_408, width), 1.0)
    text.add("embeddings.position_embedding.weight", (77, width), 1.0)
    text.norm("final_layer_norm", width, bias=True)
    for layer in range(layers):
        block = text / "encoder.layers" / layer
        for name in ["q", "k", "v", "out"]:
            block.linear(f"self_attn.{name}_proj", width, width)
        block.linear("mlp.fc1", width, 4 * width)
        block.linear("mlp.fc2", 4 * width, width)
        for index in [1, 2]:
            block.norm(f"layer_norm{index}", width, bias=True)


def residual_blocks(scopes: list[Scope], inputs: int, outputs: int) -> None:
    if inputs != outputs:
        scopes[0].linear("nin_shortcut", inputs, outputs, taps=1)
    for block in scopes:
        for index in [1, 2]:
            block.norm(f"norm{index}", inputs, bias=True)
            block.linear(f"conv{index}", inputs, outputs, taps=3)
            inputs = outputs


def vae(model: Scope, latent: int = 16) -> None:
    for half, stack, blocks, widths, ends in [
        ("encoder", "down", 2, [128, 128, 256, 512, 512], (3, 2 * latent)),
        ("decoder", "up", 3, [128, 128, 128, 64, 32], (latent, 3)),
    ]:
        coder, middle = model / half, max(widths)
        coder.linear("conv_in", ends[0], widths[0], taps=3)
        for index in range(4):
            level = coder / stack / (index if stack == "down" else 3 - index)
            inputs, outputs = widths[index : index + 2]
            residual_blocks([level / "block" / block for block in range(blocks)], inputs, outputs)
            if index < 3:
                level.linear(f"{stack}sample.conv", outputs, outputs, taps=3)
        residual_blocks([coder / "mid.block_1", coder / "mid.block_2"], middle, middle)
        coder.norm("mid.attn_1.norm", middle, bias=True)
        for name in ["q", "k", "v", "proj_out"]:
            coder.linear(f"mid.attn_1.{name}", middle, middle, taps=1)
        coder.norm("norm_out", widths[-1], bias=True)
        coder.linear("conv_out", widths[-1], ends[1], taps=3)


def wan(model: Scope) -> None:
    width, hidden = 1536, 8960
    model.linear("patch_embedding", 16, width, taps=(1, 2, 2))
    for name, inputs in [("text", 4096), ("time", 256)]:
        model.linear(f"{name}_embedding.0", inputs, width)
        model.linear(f"{name}_embedding.2", width, width)
    model.linear("time_projection.1", width, 6 * width)
    model.linear("head.head", width, PATCH)
    model.add("head.modulation", (1, 2, width), 0.1)
    for layer in range(30):
        block = model / "blocks" / layer
        block.add("modulation", (1, 6, width), 0.1)
        block.norm("norm3", width, bias=True)
        block.linear("ffn.0", width, hidden)
        block.linear("ffn.2", hidden, width)
        for attention in [block / "self_attn", block / "cross_attn"]:
            for name in "qkvo":
                attention.linear(name, width, width)
            for name in "qk":
                attention.norm(f"norm_{name}", width)


def umt5(model: Scope) -> None:
    t5(model, tokens=256_384, width=4096, layers=1)


def wan_vae(model: Scope) -> None:
    cube = (3, 3, 3)

    def norm(scope: Scope, name: str, width: int, axes: int = 3) -> None:
        scope.add(f"{name}.gamma", (width, *[1] * axes), 0.1, mean=1.0)

    def residual_block(block: Scope, inputs: int, outputs: int) -> None:
        if inputs != outputs:
            block.linear("shortcut", inputs, outputs, taps=(1, 1, 1))
        for first, width in [(0, inputs), (3, outputs)]:
            norm(block, f"residual.{first}", width)
            block.linear(f"residual.{6 if first else 2}", width, outputs, taps=cube)

    model.linear("conv1", 32, 32, taps=(1, 1, 1))
    model.linear("conv2", 16, 16, taps=(1, 1, 1))
    for half, stack, blocks, widths, ends, timed_levels in [
        ("encoder", "downsamples", 2, [96, 192, 384, 384], (3, 32), [1, 2]),
        ("decoder", "upsamples", 3, [384, 384, 192, 96], (16, 3), [0, 1]),
    ]:
        coder, width, growth = model / half, widths[0], 2 if half == "decoder" else 1
        coder.linear("conv1", ends[0], width, taps=cube)
        for level, outputs in enumerate(widths):
            *residuals, resampler = (coder / stack / (level * (blocks + 1) + at) for at in range(blocks + 1))
            for block in residuals:
                residual_block(block, width, outputs)
                width = outputs
            if level in timed_levels:
                resampler.linear("time_conv", width, growth * width, taps=(3, 1, 1))
            if level < 3:
                resampler.linear("resample.1", width, width // growth, taps=3)
                width //= growth
        for index in [0, 2]:
            residual_block(coder / "middle" / index, 384, 384)
        norm(coder, "middle.1.norm", 384, axes=2)
        coder.linear("middle.1.to_qkv", 384, 3 * 384, taps=1)
        coder.linear("middle.1.proj", 384, 384, taps=1)
        norm(coder, "head.0", width)
        coder.linear("head.2", width, ends[1], taps=cube)


def qwen_image(model: Scope) -> None:
    width, text, block = 3072, 3584, model / "transformer_blocks.0"
    model.norm("txt_norm", text)
    for name, inputs, outputs in [
        ("img_in", PATCH, width),
        ("txt_in", text, width),
        ("time_text_embed.timestep_embedder.linear_1", 256, width),
        ("time_text_embed.timestep_embedder.linear_2", width, width),
        ("norm_out.linear", width, 2 * width),
        ("proj_out", width, PATCH),
    ]:
        model.linear(name, inputs, outputs)
    for name in ["to_q", "to_k", "to_v", "to_out.0", "add_q_proj", "add_k_proj", "add_v_proj", "to_add_out"]:
        block.linear(f"attn.{name}", width, width)
    for name in ["q", "k", "added_q", "added_k"]:
        block.norm(f"attn.norm_{name}", HEAD)
    for stream in ["img", "txt"]:
        for name, inputs, outputs in [("mod.1", 1, 6), ("mlp.net.0.proj", 1, 4), ("mlp.net.2", 4, 1)]:
            block.linear(f"{stream}_{name}", inputs * width, outputs * width)


def qwen2(model: Scope) -> None:
    width, block = 3584, model / "model.layers.0"
    model.add("model.embed_tokens.weight", (152_064, width), 1.0)
    model.norm("model.norm", width)
    for name, heads in [("q", 28), ("k", 4), ("v", 4)]:
        block.linear(f"self_attn.{name}_proj", width, heads * HEAD)
    block.linear("self_attn.o_proj", width, width, bias=False)
    for name, inputs, outputs in [("gate", width, TEXT), ("up", width, TEXT), ("down", TEXT, width)]:
        block.linear(f"mlp.{name}_proj", inputs, outputs, bias=False)
    for name in ["input", "post_attention"]:
        block.norm(f"{name}_layernorm", width)


def unet_stage(stage: Scope, inputs: int, width: int, depth: int) -> None:
    residual, transformer = stage / 0, stage / 1
    for layers, convolution, channels in [("in_layers", 2, inputs), ("out_layers", 3, width)]:
        residual.norm(f"{layers}.0", channels, bias=True)
        residual.linear(f"{layers}.{convolution}", channels, width, taps=3)
    residual.linear("emb_layers.1", 1280, width)
    if inputs != width:
        residual.linear("skip_connection", inputs, width, taps=1)
    if depth:
        transformer.norm("norm", width, bias=True)
        transformer.linear("proj_in", width, width)
        transformer.linear("proj_out", width, width)
    for layer in range(depth):
        block = transformer / "transformer_blocks" / layer
        for index in [1, 2, 3]:
            block.norm(f"norm{index}", width, bias=True)
        for attention, source in [(block / "attn1", width), (block / "attn2", 2048)]:
            for name, channels in [("q", width), ("k", source), ("v", source)]:
                attention.linear(f"to_{name}", channels, width, bias=False)
            attention.linear("to_out.0", width, width)
        block.linear("ff.net.0.proj", width, 8 * width)
        block.linear("ff.net.2", 4 * width, width)


def sdxl(model: Scope) -> None:
    """With the fewer blocks of Segmind Vega, which are of the same kinds."""
    clip(model / "conditioner.embedders.0.transformer")
    clip(model / "conditioner.embedders.1.transformer", width=1280, layers=32)
    model.add("conditioner.embedders.1.transformer.text_model.text_projection", (1280, 1280), 0.03)
    unet, levels, skips = model / "model.diffusion_model", [(320, 0), (640, 1), (1280, 2)], [320]
    for name, inputs in [("time_embed", 320), ("label_emb.0", 2816)]:
        unet.linear(f"{name}.0", inputs, 1280)
        unet.linear(f"{name}.2", 1280, 1280)
    unet.linear("input_blocks.0.0", 4, 320, taps=3)
    for width, depth in levels:
        for _ in range(2):
            unet_stage(unet / "input_blocks" / len(skips), skips[-1], width, depth)
            skips.append(width)
        if width < 1280:
            unet.linear(f"input_blocks.{len(skips)}.0.op", width, width, taps=3)
            skips.append(width)
    unet_stage(unet / "middle_block", 1280, 1280, 0)
    inputs = 1280
    for level, (width, depth) in enumerate(reversed(levels)):
        for index in range(3):
            unet_stage(unet / "output_blocks" / (3 * level + index), inputs + skips.pop(), width, depth)
            inputs = width
        if depth:
            unet.linear(f"output_blocks.{3 * level + 2}.2.conv", width, width, taps=3)
    unet.norm("out.0", 320, bias=True)
    unet.linear("out.2", 320, 4, taps=3)


def sdxl_vae(model: Scope) -> None:
    vae(model, latent=4)
    model.linear("quant_conv", 8, 8, taps=1)
    model.linear("post_quant_conv", 4, 4, taps=1)


def esrgan(model: Scope) -> None:
    width, growth = 64, 32
    model.linear("conv_first", 3, width, taps=3)
    for block in range(1, 4):
        for index in range(5):
            outputs = growth if index < 4 else width
            model.linear(f"body.0.rdb{block}.conv{index + 1}", width + index * growth, outputs, taps=3)
    for name in ["body", "up1", "hr"]:
        model.linear(f"conv_{name}", width, width, taps=3)
    model.linear("conv_last", width, 3, taps=3)
    # The image is cut off at 0 and 1.
    model.add("conv_last.bias", (3,), 0.0, mean=0.5)


SMALL: list[Callable[[Scope], None]] = [z_image, z_image_lora, flux, qwen3, t5, clip, vae, esrgan]
LARGE: list[Callable[[Scope], None]] = [wan, umt5, wan_vae, qwen_image, qwen2, sdxl, sdxl_vae]
MODELS = {model.__name__: model for model in SMALL + LARGE}


def write(path: Path, tensors: dict[str, NDArray[np.float16]]) -> None:
    ends = np.cumsum([tensor.nbytes for tensor in tensors.values()]).tolist()
    index = {
        name: {"dtype": "F16", "shape": tensor.shape, "data_offsets": [end - tensor.nbytes, end]}
        for (name, tensor), end in zip(tensors.items(), ends, strict=True)
    }
    header = json.dumps(index).encode()
    header = header.ljust(math.ceil(len(header) / 64) * 64 + 56)
    with path.open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        for tensor in tensors.values():
            tensor.tofile(file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="gets MODEL.safetensors for each")
    parser.add_argument("models", nargs="+", choices=MODELS)
    arguments = parser.parse_args()
    for name in arguments.models:
        scope = Scope({})
        MODELS[name](scope)
        write(arguments.folder / f"{name}.safetensors", scope.tensors)


if __name__ == "__main__":
    main()
