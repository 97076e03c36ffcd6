#!/usr/bin/env python3
"""Times Z-Image's attention in cuDNN and in `gyre bench`, in turns on one card. Needs PyTorch with CUDA.

Usage: ci/attention_peer.py target/release/gyre [ROUNDS]
"""

import importlib
import statistics
import subprocess
import sys
import time

HEADS, TOKENS, HEAD_SIZE = 30, 4224, 128
OPERATIONS = 4 * HEADS * TOKENS * TOKENS * HEAD_SIZE
# As in `gyre bench`, a timing follows an untimed run of about 400 ms, in which the card's clock settles.
RUNS = 800


def cudnn_seconds() -> float:
    """cuDNN gets its best case: dense F16 operands, and an F16 result."""
    # By name, so that the type checker needs no PyTorch.
    torch = importlib.import_module("torch")
    attention = importlib.import_module("torch.nn.attention")
    operands = torch.randn(3, 1, HEADS, TOKENS, HEAD_SIZE, device="cuda", dtype=torch.float16).unbind()

    def batch() -> float:
        start = time.perf_counter()
        for _ in range(RUNS):
            torch.nn.functional.scaled_dot_product_attention(*operands)
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / RUNS

    with attention.sdpa_kernel(attention.SDPBackend.CUDNN_ATTENTION):
        batch()
        return batch()


def gyre_seconds(gyre: str) -> float:
    command = [gyre, "bench", "attention", "--layer", "Z-Image", "--rounds", "1"]
    table = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    row = next(line for line in table.splitlines() if line.startswith("Z-Image"))
    return float(row.split()[1]) / 1e6


def main() -> None:
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    rounds = int(sys.argv[2]) if len(sys.argv) == 3 else 3
    pairs = [(cudnn_seconds(), gyre_seconds(sys.argv[1])) for _ in range(rounds)]
    theirs, ours = (statistics.median(times) for times in zip(*pairs, strict=True))
    for name, seconds in ("cuDNN", theirs), ("gyre", ours):
        print(f"{name:6}{seconds * 1e6:7.1f} us{OPERATIONS / seconds / 1e12:6.0f} TFLOPS")
    print(f"gyre has {theirs / ours:.0%} of cuDNN's speed")


if __name__ == "__main__":
    main()
