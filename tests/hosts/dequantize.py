"""Replaces the blocks in a file by their values as F32, from ggml's own dequantizer."""

import argparse
import ctypes
from pathlib import Path

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("ggml", help="the path of libggml-base")
parser.add_argument("type", help="one of ggml's names")
parser.add_argument("count", type=int, help="how many values the blocks hold")
parser.add_argument("file", type=Path)
given = parser.parse_args()
values = (ctypes.c_float * given.count)()
dequantize = getattr(ctypes.CDLL(given.ggml), f"dequantize_row_{given.type}")
dequantize(given.file.read_bytes(), values, ctypes.c_int64(given.count))
given.file.write_bytes(bytes(values))
