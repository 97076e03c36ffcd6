"""Tests of the benchmark. The host tests run them, with a llama.cpp's programs in $LLAMA and gyre in $PLUGIN."""

import contextlib
import io
import json
import os
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import gguf
import numpy as np

from . import models, presets
from .__main__ import main
from .report import Results, markdown
from .rows import ROWS, Row


def tiny_layout(layers: int) -> presets.Layout:
    metadata, outside = presets.common(256, 4, 2, 64, 256, 512)
    layer = presets.norms(256, "attn_norm", "ffn_norm") | presets.norms(64, "attn_q_norm", "attn_k_norm")
    layer |= presets.attention(256, 4, 2, 64) | presets.experts(256, 256, 8)
    return presets.Layout("qwen3moe", metadata | presets.routing(8, 2, 256), outside, [layer] * layers)


TINY = models.Model(presets.Preset("Tiny", tiny_layout, 2, 1), "Q4_K_M")
# Its device has room for every process, and it notes the backend of each run. A row's options say whether
# it hangs or crashes on gyre between its two tests.
SCRIPTED_HOST = """#!/bin/sh
[ "$1" = --list-devices ] && echo "  GYRE0: Card (99999 MiB, 99999 MiB free)" && exit
echo "llama-bench: benchmark 1/2: warmup prompt run" >&2
echo "[$GGML_BACKEND_PATH]" >> "$0.log"
echo '{"n_prompt": 8, "samples_ts": [1, 30, 20]}'
case "${GGML_BACKEND_PATH:+ours} $5" in "ours hang") exec sleep 60;; "ours crash") echo broken; exit 3;; esac
echo '{"n_prompt": 0, "samples_ts": [5, 5, 5]}'
"""


class Tests(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.scratch = self.folder / "scratch"
        self.scratch.mkdir()
        self.enterContext(mock.patch.object(models, "SHARD_BYTES", 1 << 20))

    def run_rows(self, rows: list[Row], *options: str) -> tuple[int, str, Results]:
        """The exit status, all that is printed, and the saved rates."""
        saved, printed = self.folder / "rates.json", io.StringIO()
        shared = ["--plugin", os.environ["PLUGIN"], "--json", str(saved), "--scratch", str(self.scratch)]
        with (
            mock.patch("ci.matrix.__main__.ROWS", rows),
            mock.patch.object(sys, "argv", ["matrix", "--repetitions", "3", *shared, *options]),
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
        ):
            status = main()
        self.assertEqual(list(self.scratch.iterdir()), [])
        return status, printed.getvalue(), json.loads(saved.read_text())

    def test_a_real_host_fills_every_cell(self) -> None:
        rows = [
            Row("deep", TINY, (8, 4), 2, "-d 16 -t 1"),
            Row("batched", TINY, (4,), 2, "-kvu -t 1", sequences=(4, 2)),
        ]
        devices = ["--device", "GYRE_CPU", "--peer-device", "none"]
        status, printed, results = self.run_rows(rows, "--llama", os.environ["LLAMA"], *devices)
        self.assertEqual(status, 0, printed)
        for row in rows:
            self.assertEqual([list(rates) for rates in results[row.name].values()], [row.tests()] * 2)

    def test_a_failure_costs_only_its_cell_and_the_peer_runs_once(self) -> None:
        host = self.folder / "llama-bench"
        host.write_text(SCRIPTED_HOST)
        host.chmod(0o755)
        rows = [Row(name, TINY, (8,), options=name) for name in ("hang", "crash", "fine")]
        rows += [Row("forced", TINY, (8,), options="fine", settings="GYRE_GPU_ISA=sm_80")]
        rows += [Row("batched", TINY, sequences=(4,))]
        options = ["--llama", str(self.folder), "--peer-device", "GYRE0", "--no-warming", "--timeout", "5"]
        status, printed, results = self.run_rows(rows, *options)
        self.assertEqual(status, 1)
        for part in ["hang on GYRE0 did not finish", "status 3: ['broken']", "no llama-batched-bench"]:
            self.assertIn(part, printed)
        whole, half = {"prefill 8": 20, "decode": 5}, {"prefill 8": 20}
        gyre = {"hang": half, "crash": half, "fine": whole, "forced": whole}
        self.assertEqual(results, {name: {"peer": whole, "gyre": rates} for name, rates in gyre.items()})

        log = host.with_suffix(".log")
        self.assertEqual(log.read_text().count("[]"), 3)
        log.unlink()
        earlier = (self.folder / "rates.json").rename(self.folder / "earlier.json")
        self.run_rows(rows[2:3], *options, "--reuse-peer", str(earlier))
        self.assertEqual(log.read_text(), f"[{os.environ['PLUGIN']}]\n")

    def test_experts_differ_and_tokens_spread_over_them(self) -> None:
        models.write([TINY], self.scratch)
        tensors = {
            tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type)
            for file in self.scratch.iterdir()
            for tensor in gguf.GGUFReader(file).tensors
        }
        self.assertEqual(tensors.keys(), TINY.tensors().keys())
        rows = tensors["blk.0.ffn_up_exps.weight"].reshape(-1, 256)
        self.assertEqual(len(np.unique(rows, axis=0)), len(rows))
        self.assertAlmostEqual(float(rows.std()), 0.02, delta=0.002)
        scores = tensors["token_embd.weight"] @ tensors["blk.0.ffn_gate_inp.weight"].T
        self.assertGreater(np.bincount(scores.argmax(axis=1), minlength=8).min(), len(scores) / 16)

    def test_the_means_leave_out_what_is_set_apart(self) -> None:
        ratios = {"llama-q8": 2, "llama-q3k": 8, "llama-f16": 1, "llama-sm86": 1, "qwen3-moe-cpu-experts": 1}
        results = {
            row.name: {
                "peer": dict.fromkeys(row.tests(), 1e3),
                "gyre": dict.fromkeys(row.tests(), 1e3 * ratios[row.name]),
            }
            for row in ROWS
            if row.name in ratios
        }
        report = markdown(ROWS, results)
        self.assertIn(
            "| Decode | 2 | 4.00 | 2.00 (`llama-q8`, decode) | 8.00 (`llama-q3k`, decode) |", report
        )
        self.assertIn("| Llama-3-8B | 2.00 | 2.00 | 2.00 (`llama-q8`, prefill 512) | 8.00 (", report)
        self.assertIn("| `llama-q3k` | Llama-3-8B, Q3_K | 1,000; 8,000; **8.00** |", report)
        del results["llama-q3k"]["gyre"]["decode"]
        self.assertIn("| Decode | 2 | failed | failed (`llama-q3k`, decode) |", markdown(ROWS, results))
