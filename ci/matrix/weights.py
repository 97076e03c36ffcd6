"""Random weights of any ggml type, made fast by repeating one pool of blocks for each type."""

from collections.abc import Iterator
from functools import cache
from math import prod

import gguf
import numpy as np
from numpy.typing import NDArray

Type = gguf.GGMLQuantizationType
Bytes = NDArray[np.uint8]

SPREAD = 0.02
# Both are primes, so that no two rows of a matrix are the same. Equal rows would send every token to the same experts.
POOL_BLOCKS = 65_537
POOL_VALUES = 16_777_259
# The gguf module cannot encode these types or the i-quants, so their blocks are random but for the F16 scales.
# This gives each scale's byte offset and relative size. An i-quant has one, at the start.
SCALES: dict[str, dict[int, float]] = {
    "Q3_K": {108: 1},
    "Q4_K": {0: 1, 2: 7.5},
    "Q5_K": {0: 1, 2: 15.5},
    "Q6_K": {208: 1},
}


@cache
def pool(kind: Type) -> Bytes:
    """Blocks whose values have a standard deviation of about SPREAD, one to a row."""
    random = np.random.default_rng(kind.value)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    count = POOL_BLOCKS if values > 1 else POOL_VALUES
    scales = {0: 1.0} if kind.name.startswith("IQ") else SCALES.get(kind.name)
    if scales is None and kind.name != "NVFP4":
        floats = random.standard_normal((count, values), np.float32) * SPREAD
        return np.asarray(gguf.quantize(floats, kind)).view(np.uint8).reshape(count, size)
    blocks = random.integers(0, 256, (count, size), dtype=np.uint8)
    if scales is None:
        # Four small E4M3 scales.
        blocks[:, :4] = random.integers(2, 6, (count, 4))
        return blocks

    def set_scales(unit: float) -> None:
        for offset, weight in scales.items():
            blocks[:, offset : offset + 2] = np.array([unit * weight], np.float16).view(np.uint8)

    set_scales(1)
    set_scales(SPREAD / float(gguf.dequantize(blocks[:256], kind).std()))
    return blocks


def pieces(name: str, shape: tuple[int, ...], kind: Type, random: np.random.Generator) -> Iterator[Bytes]:
    """The bytes of one tensor, in order."""
    if name.endswith("ssm_a"):
        yield (-random.uniform(0.01, 1, shape)).astype(np.float32).view(np.uint8)
    elif name.endswith("conv1d.weight"):
        yield random.normal(0, 0.5, shape).astype(np.float32).view(np.uint8)
    elif any(part in name for part in ("norm", "scale", "rope_freqs")):
        yield np.ones(shape, np.float32).view(np.uint8)
    else:
        blocks, left = pool(kind), prod(shape) // gguf.GGML_QUANT_SIZES[kind][0]
        start = int(random.integers(len(blocks)))
        while left:
            piece = blocks[start : start + left]
            yield piece
            start, left = 0, left - len(piece)
