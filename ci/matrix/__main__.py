"""Times gyre beside a peer backend in llama.cpp, on models with real shapes and random weights.

Prints Markdown tables, whose cells hold the peer's tokens per second, gyre's, and their ratio.
Needs numpy, and the gguf module of llama.cpp 1.0.
"""

import argparse
import json
import re
import signal
import sys
import tempfile
from pathlib import Path

from .host import Side
from .report import Results, cells_of, markdown
from .rows import ROWS, Row
from .schedule import Schedule, as_the_peer_runs, say


def existing(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"cannot find {text}")
    return Path(text).absolute()


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_arguments() -> argparse.Namespace:
    names = ", ".join(row.name for row in ROWS)
    parser = argparse.ArgumentParser("python3 -m ci.matrix", description=__doc__, epilog=f"rows: {names}")
    add = parser.add_argument
    add("rows", nargs="?", default="", help="a regular expression that picks rows by name; by default all")
    add(
        "--llama",
        type=existing,
        metavar="DIR",
        help="the folder of llama-bench, and of llama-batched-bench if there is one",
    )
    add("--plugin", type=existing, metavar="FILE", help="libggml_gyre.so")
    add(
        "--peer", type=existing, metavar="FILE", help="the peer's library, unless the host finds it by itself"
    )
    add("--device", default="GYRE0", help="gyre's device (%(default)s)")
    add(
        "--peer-device",
        default="CUDA0",
        metavar="DEVICE",
        help="the peer's, or none for the CPU (%(default)s)",
    )
    add("--json", type=Path, metavar="FILE", help="where to keep the rates, which are saved after each row")
    add(
        "--reuse-peer",
        type=existing,
        metavar="FILE",
        help="take the peer's rates from such a file, where it has them",
    )
    add(
        "--show",
        type=existing,
        action="append",
        metavar="FILE",
        help="time nothing, and print the rates in such files",
    )
    add(
        "--repetitions",
        type=positive,
        default=7,
        metavar="N",
        help="a rate is the median of so many (%(default)s)",
    )
    add(
        "--timeout",
        type=positive,
        default=30,
        metavar="SECONDS",
        help="for the tests of one side of a row (%(default)s)",
    )
    add("--no-warming", action="store_true", help="do not fill gyre's kernel cache first")
    add(
        "--scratch",
        type=existing,
        default="/dev/shm",
        metavar="DIR",
        help="where models are written (%(default)s)",
    )
    arguments = parser.parse_args()
    if not arguments.show and not (arguments.llama and arguments.plugin):
        parser.error("give --llama and --plugin, or --show")
    if arguments.json and arguments.json.absolute() == arguments.reuse_peer:
        parser.error("--json would overwrite the file of --reuse-peer")
    return arguments


def measure(arguments: argparse.Namespace, rows: list[Row], results: Results) -> None:
    gyre = Side(arguments.llama, arguments.plugin, arguments.device)
    peer = Side(arguments.llama, arguments.peer, arguments.peer_device)
    if any(row.sequences for row in rows) and not (arguments.llama / "llama-batched-bench").exists():
        say("there is no llama-batched-bench, so its rows are left out")
        rows = [row for row in rows if not row.sequences]
    device_bytes = 0.95 * min(gyre.free_memory(), peer.free_memory())
    earlier: Results = json.loads(arguments.reuse_peer.read_text()) if arguments.reuse_peer else {}
    with tempfile.TemporaryDirectory(prefix="gyre-matrix-", dir=arguments.scratch) as folder:
        schedule = Schedule(gyre, peer, Path(folder), arguments.repetitions, arguments.timeout, device_bytes)
        for row in rows:
            if row.name in earlier and all(cell.peer for cell in cells_of(row, earlier)):
                schedule.peer_rates[as_the_peer_runs(row)] = earlier[row.name]["peer"]
        if not arguments.no_warming:
            schedule.warm(rows)
        for row, theirs, ours in schedule.measure(rows):
            results[row.name] = {"peer": theirs, "gyre": ours}
            figures = (f"{cell.test}: {cell.figures().replace('*', '')}" for cell in cells_of(row, results))
            say(f"{row.name}  {' | '.join(figures)}")
            if arguments.json:
                arguments.json.write_text(json.dumps(results, indent=1))


def main() -> int:
    """Fails if a cell lacks a rate. However the run ends, it prints the rows that it has and removes its models."""
    arguments = parse_arguments()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    rows: list[Row] = []
    results: Results = {}
    try:
        rows = [row for row in ROWS if re.search(arguments.rows, row.name)]
        if not rows:
            raise LookupError(f"no row matches {arguments.rows}; --help lists them")
        for file in arguments.show or []:
            results |= json.loads(file.read_text())
        if not arguments.show:
            measure(arguments, rows, results)
    except KeyboardInterrupt:
        say("interrupted")
        return 1
    except (OSError, LookupError, json.JSONDecodeError, re.error) as error:
        say(f"error: {error}")
        return 1
    finally:
        print(markdown(rows, results))
    return int(
        any(not cell.ratio() for row in rows if row.name in results for cell in cells_of(row, results))
    )


if __name__ == "__main__":
    sys.exit(main())
