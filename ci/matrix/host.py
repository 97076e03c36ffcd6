"""Runs llama.cpp's benchmarks, and reads what they print."""

import json
import os
import re
import signal
import statistics
import subprocess
import threading
from collections import defaultdict, deque
from pathlib import Path
from typing import NamedTuple

from .rows import Row

# Tokens per second, by test.
Rates = dict[str, float]
# llama-batched-bench has no repetitions, so each batch size is named several times. Each needs a prefill of its own.
MOST_BATCHED_REPETITIONS = 3
# It prints from a thread that loses its last lines at exit. These batches keep it running until its results are read.
SPARE_BATCHES = ",1" * 2000


class Side(NamedTuple):
    """A backend in a llama.cpp."""

    programs: Path
    library: Path | None
    device: str

    def environment(self, settings: str = "") -> dict[str, str]:
        variables = os.environ | dict(setting.split("=") for setting in settings.split())
        variables.pop("GGML_BACKEND_PATH", None)
        return variables | ({"GGML_BACKEND_PATH": str(self.library)} if self.library else {})

    def free_memory(self) -> int:
        """The device's free bytes. Raises LookupError if the host does not have the device."""
        if self.device == "none":
            return 0
        command = [str(self.programs / "llama-bench"), "--list-devices"]
        listed = subprocess.run(
            command, check=False, env=self.environment(), capture_output=True, text=True, errors="replace"
        )
        found = re.search(rf"^ *{re.escape(self.device)}: .* (\d+) MiB free", listed.stdout, re.MULTILINE)
        if not found:
            raise LookupError(f"llama-bench has no {self.device}:\n{listed.stderr}{listed.stdout}")
        return int(found[1]) << 20

    def command(self, row: Row, model: Path, repetitions: int) -> list[str]:
        shared = ["-m", str(model), "-dev", self.device, *row.options.split()]
        shared += [] if "-fa" in shared else ["-fa", "1"]
        prompts = ",".join(map(str, row.prompts))
        if not row.sequences:
            tests = f"-p {prompts} -n {row.generated} -r {repetitions} -o jsonl --progress"
            return [str(self.programs / "llama-bench"), *shared, *tests.split()]
        batches = ",".join(str(count) for count in row.sequences for _ in range(repetitions))
        # A sequence's own cache is padded to a multiple of 256 tokens.
        context = max(row.sequences) * -(-(row.prompts[0] + row.generated) // 256) * 256
        tests = f"-ngl 999 -c {context} -npp {prompts} -ntg {row.generated} -npl {batches}{SPARE_BATCHES}"
        return [str(self.programs / "llama-batched-bench"), *shared, *tests.split()]


class Run:
    """One side of one row, in a process of its own.

    Starting, loading and exiting take longer than the tests do. So the process is suspended once it has loaded its
    model, and again after its last test. Several can then load or exit at once, and each is timed while the others
    stand still.
    """

    def __init__(self, side: Side, row: Row, model: Path, repetitions: int) -> None:
        if row.sequences:
            repetitions = min(repetitions, MOST_BATCHED_REPETITIONS)
        self.row = row
        self.samples: defaultdict[str, list[float]] = defaultdict(list)
        self.samples_left = repetitions * len(row.tests())
        self.last_lines: deque[str] = deque(maxlen=3)
        self.failure: str | None = None
        # Each is also set when the process ends.
        self.loaded, self.measured = threading.Event(), threading.Event()
        self.process = subprocess.Popen(
            side.command(row, model, repetitions),
            env=side.environment(row.settings),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        threading.Thread(target=self.read, daemon=True).start()

    def read(self) -> None:
        assert self.process.stdout
        with self.process.stdout as lines:
            for line in lines:
                # llama-bench's progress, or the head of llama-batched-bench's table.
                if not self.loaded.is_set() and (": warmup " in line or "S_TG t/s" in line):
                    self.suspend(self.loaded)
                elif self.samples_left and (result := parse(line)):
                    test, samples = result
                    self.samples[test] += samples
                    self.samples_left -= len(samples)
                    if not self.samples_left:
                        self.suspend(self.measured)
                elif line.strip():
                    self.last_lines.append(line.strip()[:200])
        self.loaded.set()
        self.measured.set()

    def suspend(self, reached: threading.Event) -> None:
        self.process.send_signal(signal.SIGSTOP)
        reached.set()

    def resume(self) -> None:
        self.process.send_signal(signal.SIGCONT)

    def wait_for(self, stage: threading.Event, seconds: float) -> None:
        if not self.failure and not stage.wait(seconds):
            self.failure = f"did not {'load' if stage is self.loaded else 'finish'} in time"
            self.kill()

    def measure(self, seconds: float) -> Rates:
        """The median of each test that ends within so many seconds."""
        self.resume()
        self.wait_for(self.measured, seconds)
        if self.samples_left and not self.failure:
            self.failure = f"ended with status {self.process.wait()}: {list(self.last_lines)}"
        return {test: statistics.median(samples) for test, samples in list(self.samples.items())}

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()


def parse(line: str) -> tuple[str, list[float]] | None:
    """The test and the rates in a line of either program's results."""
    if line.startswith("{") and line.rstrip().endswith("}"):
        result = json.loads(line)
        return f"prefill {result['n_prompt']}" if result["n_prompt"] else "decode", result["samples_ts"]
    if re.fullmatch(r"(\| *[\d.]+ ){10}\|\s*", line):
        cells = line.split("|")
        return f"decode, {int(cells[3])} sequences", [float(cells[8])]
    return None


def stop(runs: list[Run]) -> None:
    """Ends the processes, all at once."""
    for run in runs:
        run.process.kill()
    for run in runs:
        run.process.wait()
