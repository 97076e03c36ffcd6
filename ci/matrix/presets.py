"""The metadata and tensor shapes of real models, under llama.cpp's names. Shapes are outermost first."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

Shapes = dict[str, tuple[int, ...]]


class Layout(NamedTuple):
    architecture: str
    metadata: dict[str, Any]
    outside_layers: Shapes
    layers: list[Shapes]


class Preset(NamedTuple):
    title: str
    # Takes the number of layers.
    layout: Callable[[int], Layout]
    layers: int
    # So many of the first layers hold one of each kind.
    varied_layers: int


def attention(width: int, heads: int, kv_heads: int, head: int, gated: bool = False) -> Shapes:
    return {
        "attn_q": (heads * head * (1 + gated), width),
        "attn_k": (kv_heads * head, width),
        "attn_v": (kv_heads * head, width),
        "attn_output": (width, heads * head),
    }


def feed_forward(width: int, inner: int, suffix: str = "", *stack: int) -> Shapes:
    return {
        f"ffn_gate{suffix}": (*stack, inner, width),
        f"ffn_up{suffix}": (*stack, inner, width),
        f"ffn_down{suffix}": (*stack, width, inner),
    }


def experts(width: int, inner: int, count: int) -> Shapes:
    return {"ffn_gate_inp": (count, width)} | feed_forward(width, inner, "_exps", count)


def norms(size: int, *names: str) -> Shapes:
    return {name: (size,) for name in names}


def common(
    width: int, heads: int, kv_heads: int | list[int], head: int, ffn: int | list[int], vocab: int
) -> tuple[dict[str, Any], Shapes]:
    meta = {
        "context_length": 131072,
        "embedding_length": width,
        "feed_forward_length": ffn,
        "vocab_size": vocab,
        "attention.head_count": heads,
        "attention.head_count_kv": kv_heads,
        "attention.key_length": head,
        "attention.value_length": head,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "rope.freq_base": 500000.0,
    }
    return meta, {"token_embd": (vocab, width), "output_norm": (width,), "output": (vocab, width)}


def routing(count: int, used: int, inner: int) -> dict[str, Any]:
    return {"expert_count": count, "expert_used_count": used, "expert_feed_forward_length": inner}


def llama(layers: int) -> Layout:
    meta, outer = common(4096, 32, 8, 128, 14336, 128256)
    layer = norms(4096, "attn_norm", "ffn_norm") | attention(4096, 32, 8, 128) | feed_forward(4096, 14336)
    return Layout("llama", meta, outer, [layer] * layers)


def qwen3_moe(layers: int) -> Layout:
    meta, outer = common(2048, 32, 4, 128, 768, 151936)
    layer = (
        norms(2048, "attn_norm", "ffn_norm")
        | norms(128, "attn_q_norm", "attn_k_norm")
        | attention(2048, 32, 4, 128)
        | experts(2048, 768, 128)
    )
    return Layout("qwen3moe", meta | routing(128, 8, 768), outer, [layer] * layers)


def qwen35(
    width: int, heads: int, kv_heads: int, value_heads: int, ffn: int, moe: bool, layers: int
) -> Layout:
    """Three Gated DeltaNet layers to each layer of attention."""
    meta, outer = common(width, heads, kv_heads, 256, ffn, 248320)
    values, mixed = value_heads * 128, (value_heads + 32) * 128
    meta |= {
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "ssm.conv_kernel": 4,
        "ssm.inner_size": values,
        "ssm.state_size": 128,
        "ssm.time_step_rank": value_heads,
        "ssm.group_count": 16,
    }
    rest = norms(width, "attn_norm", "post_attention_norm")
    if moe:
        meta |= routing(256, 8, ffn) | {"expert_shared_feed_forward_length": ffn}
        rest |= (
            experts(width, ffn, 256) | feed_forward(width, ffn, "_shexp") | {"ffn_gate_inp_shexp": (width,)}
        )
    else:
        rest |= feed_forward(width, ffn)
    full = attention(width, heads, kv_heads, 256, gated=True) | norms(256, "attn_q_norm", "attn_k_norm")
    delta = {
        "attn_qkv": (mixed, width),
        "attn_gate": (values, width),
        "ssm_conv1d": (mixed, 4),
        "ssm_dt.bias": (value_heads,),
        "ssm_a": (value_heads,),
        "ssm_beta": (value_heads, width),
        "ssm_alpha": (value_heads, width),
        "ssm_norm": (128,),
        "ssm_out": (width, values),
    }
    return Layout(
        "qwen35moe" if moe else "qwen35",
        meta,
        outer,
        [rest | (full if i % 4 == 3 else delta) for i in range(layers)],
    )


def gemma4(width: int, heads: int, kv_heads: int, ffn: int, moe: bool, layers: int) -> Layout:
    """Five windowed layers with heads of 256 to each global one with heads of 512, whose keys are also its values."""
    windowed = [i % 6 != 5 for i in range(layers)]
    meta, outer = common(width, heads, [kv_heads if w else kv_heads // 4 for w in windowed], 512, ffn, 262144)
    meta |= {
        "attention.sliding_window_pattern": windowed,
        "attention.sliding_window": 1024,
        "embedding_length_per_layer_input": 0,
        "attention.key_length_swa": 256,
        "attention.value_length_swa": 256,
        "rope.dimension_count": 512,
        "rope.dimension_count_swa": 256,
        "final_logit_softcapping": 30.0,
    }
    rest = (
        norms(width, "attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm")
        | feed_forward(width, ffn)
        | {"layer_output_scale": (1,)}
    )
    if moe:
        meta |= routing(128, 8, 704)
        rest |= norms(width, "ffn_gate_inp.scale", "pre_ffw_norm_2", "post_ffw_norm_1", "post_ffw_norm_2")
        rest |= {
            "ffn_gate_inp": (128, width),
            "ffn_gate_up_exps": (128, 1408, width),
            "ffn_down_exps": (128, width, 704),
            "ffn_down_exps.scale": (128,),
        }
    near = attention(width, heads, kv_heads, 256) | norms(256, "attn_q_norm", "attn_k_norm")
    far = attention(width, heads, kv_heads // 4, 512) | norms(512, "attn_q_norm", "attn_k_norm")
    del far["attn_v"], outer["output"]
    return Layout(
        "gemma4", meta, outer | {"rope_freqs": (256,)}, [rest | (near if w else far) for w in windowed]
    )


def gpt_oss(layers: int) -> Layout:
    meta, outer = common(2880, 64, 8, 64, 2880, 201088)
    linears = attention(2880, 64, 8, 64) | experts(2880, 2880, 32)
    biases = {f"{name}.bias": shape[:-1] for name, shape in linears.items()}
    layer = linears | biases | norms(2880, "attn_norm", "post_attention_norm") | {"attn_sinks": (64,)}
    return Layout(
        "gpt-oss", meta | routing(32, 4, 2880) | {"attention.sliding_window": 128}, outer, [layer] * layers
    )


def glm_flash(layers: int) -> Layout:
    """Latent attention: one shared key of 576 values, whose first 512 are also the value."""
    meta, outer = common(2048, 20, 1, 576, 10240, 154880)
    meta |= routing(64, 4, 1536) | {
        "attention.value_length": 512,
        "attention.q_lora_rank": 768,
        "attention.kv_lora_rank": 512,
        "attention.key_length_mla": 256,
        "attention.value_length_mla": 256,
        "rope.dimension_count": 64,
        "leading_dense_block_count": 1,
        "expert_shared_count": 1,
        "expert_weights_scale": 1.8,
        "expert_weights_norm": True,
        "expert_gating_func": 2,
    }
    latent = norms(2048, "attn_norm", "ffn_norm") | {
        "attn_q_a_norm": (768,),
        "attn_kv_a_norm": (512,),
        "attn_q_a": (768, 2048),
        "attn_q_b": (5120, 768),
        "attn_kv_a_mqa": (576, 2048),
        "attn_k_b": (20, 512, 192),
        "attn_v_b": (20, 256, 512),
        "attn_output": (2048, 5120),
    }
    sparse = experts(2048, 1536, 64) | feed_forward(2048, 1536, "_shexp") | {"exp_probs_b.bias": (64,)}
    return Layout(
        "deepseek2",
        meta,
        outer,
        [latent | (sparse if i else feed_forward(2048, 10240)) for i in range(layers)],
    )


def nemotron(layers: int) -> Layout:
    """Each layer is Mamba-2 (M), experts without a gate (E) or attention (*)."""
    pattern = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"[:layers]
    meta, outer = common(
        2688, 32, [2 * (c == "*") for c in pattern], 128, [1856 * (c == "E") for c in pattern], 131072
    )
    meta |= routing(128, 6, 1856) | {
        "ssm.conv_kernel": 4,
        "ssm.inner_size": 4096,
        "ssm.state_size": 128,
        "ssm.time_step_rank": 64,
        "ssm.group_count": 8,
        "attention.layer_norm_epsilon": 1e-5,
        "expert_shared_feed_forward_length": 3712,
        "expert_shared_count": 1,
        "expert_weights_norm": True,
        "expert_weights_scale": 2.5,
    }
    sparse = experts(2688, 1856, 128) | feed_forward(2688, 3712, "_shexp") | {"exp_probs_b.bias": (128,)}
    del sparse["ffn_gate_exps"], sparse["ffn_gate_shexp"]
    mamba = {
        "ssm_in": (10304, 2688),
        "ssm_conv1d": (6144, 4),
        "ssm_conv1d.bias": (6144,),
        "ssm_dt.bias": (64,),
        "ssm_a": (64, 1),
        "ssm_d": (64, 1),
        "ssm_norm": (8, 512),
        "ssm_out": (2688, 4096),
    }
    kinds = {"M": mamba, "E": sparse, "*": attention(2688, 32, 2, 128)}
    return Layout("nemotron_h_moe", meta, outer, [{"attn_norm": (2688,)} | kinds[c] for c in pattern])


LLAMA = Preset("Llama-3-8B", llama, 32, 2)
QWEN3_MOE = Preset("Qwen3-30B-A3B", qwen3_moe, 48, 2)
QWEN35 = Preset("Qwen3.5-27B", partial(qwen35, 5120, 24, 4, 48, 17408, False), 64, 4)
QWEN35_MOE = Preset("Qwen3.5-35B-A3B", partial(qwen35, 2048, 16, 2, 32, 512, True), 40, 4)
GEMMA4 = Preset("Gemma 4 31B", partial(gemma4, 5376, 32, 16, 21504, False), 60, 6)
GEMMA4_MOE = Preset("Gemma 4 26B-A4B", partial(gemma4, 2816, 16, 8, 2112, True), 30, 6)
GPT_OSS = Preset("gpt-oss-20b", gpt_oss, 24, 2)
GLM = Preset("GLM-4.7-Flash", glm_flash, 47, 3)
NEMOTRON = Preset("Nemotron 3 Nano", nemotron, 52, 7)
