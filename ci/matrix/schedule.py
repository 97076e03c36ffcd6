"""The order of the work. Nothing is written, compiled or loaded while a row is timed."""

import os
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from . import models
from .host import Rates, Run, Side, stop
from .rows import Row

Item = TypeVar("Item")
# What a process needs on the device beside its weights: the context, the KV cache and the compute buffers.
OVERHEAD_BYTES = 3 << 30
# Processes that load share the machine, and so get a limit of their own.
LOAD_SECONDS = 180
STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"{time.monotonic() - STARTED:4.0f} s  {text}", file=sys.stderr, flush=True)


def batches(items: Iterable[Item], size: Callable[[Item], int], limit: float) -> Iterator[list[Item]]:
    """Runs of items whose sizes add up to the limit at most. A larger item stands alone."""
    batch: list[Item] = []
    for item in items:
        if batch and sum(map(size, [*batch, item])) > limit:
            yield batch
            batch = []
        batch.append(item)
    if batch:
        yield batch


def as_the_peer_runs(row: Row) -> Row:
    """Rows that differ only in gyre's settings share one run of the peer."""
    return replace(row, name="", settings="")


@dataclass
class Schedule:
    gyre: Side
    peer: Side
    # An empty folder for the models.
    folder: Path
    repetitions: int
    seconds: float
    # The bytes that the processes of one batch may take on the device together.
    device_bytes: float
    peer_rates: dict[Row, Rates] = field(default_factory=dict)

    def with_models(self, rows: list[Row]) -> Iterator[list[tuple[Row, Path]]]:
        """Groups of rows, each with its model's file, which lasts until the next group."""
        # A model is read from memory wherever the folder is.
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit = min(0.9 * shutil.disk_usage(self.folder).free, memory / 2)
        for group in batches(dict.fromkeys(row.model for row in rows), models.Model.size, limit):
            files = models.write(group, self.folder)
            say(f"wrote {sum(model.size() for model in group) / 1e9:.0f} GB of models")
            yield [(row, files[row.model]) for row in rows if row.model in files]
            models.remove(self.folder)

    def warm(self, rows: list[Row]) -> None:
        """Fills gyre's kernel cache, by running many rows at once on shortened models.

        A row that fails or overruns is passed over, since timing it will show the fault.
        """
        short = [replace(row, model=row.model.shortened(), generated=4) for row in rows]
        for group in self.with_models(short):
            largest = max(row.model.size() for row, _ in group) + OVERHEAD_BYTES
            # Processes that start together compile the same kernels, and each compiles on several cores.
            at_once = max(1, min(self.device_bytes // largest, (os.cpu_count() or 1) // 2))
            waiting, running = list(group), list[tuple[Run, float]]()
            try:
                while waiting or running:
                    if waiting and len(running) < at_once:
                        running.append(
                            (Run(self.gyre, *waiting.pop(), 1), time.monotonic() + 2 * self.seconds)
                        )
                        continue
                    time.sleep(0.02)
                    for run, deadline in list(running):
                        run.resume()
                        if run.measured.is_set() or time.monotonic() > deadline:
                            run.kill()
                            running.remove((run, deadline))
            finally:
                stop([run for run, _ in running])
        say("filled the kernel cache")

    def measure(self, rows: list[Row]) -> Iterator[tuple[Row, Rates, Rates]]:
        """Each row with the peer's rates and gyre's. A side that fails lacks some."""
        for group in self.with_models(rows):
            jobs, planned = list[tuple[Side, Row, Path]](), set(self.peer_rates)
            for row, file in group:
                if as_the_peer_runs(row) not in planned:
                    planned.add(as_the_peer_runs(row))
                    jobs.append((self.peer, replace(row, settings=""), file))
                jobs.append((self.gyre, row, file))
            for batch in batches(jobs, lambda job: job[1].model.size() + OVERHEAD_BYTES, self.device_bytes):
                yield from self.measure_batch(batch)

    def measure_batch(self, jobs: list[tuple[Side, Row, Path]]) -> Iterator[tuple[Row, Rates, Rates]]:
        runs: list[Run] = []
        try:
            for job in jobs:
                runs.append(Run(*job, self.repetitions))
            deadline = time.monotonic() + LOAD_SECONDS
            for run in runs:
                run.wait_for(run.loaded, deadline - time.monotonic())
            say(f"loaded {len(runs)} at once")
            for (side, row, _), run in zip(jobs, runs, strict=True):
                rates = run.measure(self.seconds)
                if run.failure:
                    say(f"{row.name} on {side.device} {run.failure}")
                if side is self.peer:
                    self.peer_rates[as_the_peer_runs(row)] = rates
                else:
                    yield row, self.peer_rates[as_the_peer_runs(row)], rates
        finally:
            stop(runs)
