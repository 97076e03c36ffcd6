"""The results as Markdown tables."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean
from typing import NamedTuple

from .host import Rates
from .rows import DEPTH, Row

# By the name of a row, the rates of its sides "peer" and "gyre".
Results = dict[str, dict[str, Rates]]


class Cell(NamedTuple):
    row: Row
    test: str
    peer: float | None
    gyre: float | None

    def ratio(self) -> float:
        """Zero if gyre failed, which makes this the worst cell."""
        return self.gyre / self.peer if self.gyre and self.peer else 0

    def figures(self) -> str:
        rates = [
            f"{rate:,.{0 if rate >= 100 else 1}f}" if rate else "failed" for rate in (self.peer, self.gyre)
        ]
        return "; ".join(rates + [f"**{self.ratio():.2f}**"] * bool(self.ratio()))

    def named(self) -> str:
        return f"{shown(self.ratio())} (`{self.row.name}`, {self.test})"


def shown(ratio: float) -> str:
    return f"{ratio:.2f}" if ratio else "failed"


def cells_of(row: Row, results: Results) -> list[Cell]:
    sides = results[row.name]
    return [Cell(row, test, sides["peer"].get(test), sides["gyre"].get(test)) for test in row.tests()]


def table(head: list[str], lines: Iterable[list[str]]) -> str:
    body = [f"| {' | '.join(line)} |".replace("|  ", "| ") for line in lines]
    return "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *body]) if body else ""


def by_model(cells: list[Cell]) -> str:
    """The README's chart is drawn from this table. Prefill and decode are those of a model's first row."""
    lines = []
    for title in dict.fromkeys(cell.row.model.preset.title for cell in cells):
        own = [cell for cell in cells if cell.row.model.preset.title == title]
        first = {cell.test: shown(cell.ratio()) for cell in own if cell.row == own[0].row}
        ends = [pick(own, key=Cell.ratio).named() for pick in (min, max)]
        lines.append([title, first.get("prefill 512", ""), first.get("decode", ""), *ends])
    return table(["Model", "Prefill 512", "Decode", "Worst cell", "Best cell"], lines)


def by_kind(cells: list[Cell]) -> str:
    def those(chosen: Callable[[Cell], bool]) -> list[Cell]:
        return [cell for cell in cells if not cell.row.set_apart_as() and chosen(cell)]

    kinds = {
        "All in `llama-bench`": those(lambda cell: not cell.row.sequences),
        "Prefill 512": those(lambda cell: cell.test == "prefill 512"),
        "Prefill 4 to 64": those(lambda cell: cell.test.startswith("prefill") and cell.test != "prefill 512"),
        "Decode": those(lambda cell: cell.test == "decode"),
        f"Prefill 512, {DEPTH:,} cached": those(lambda cell: cell.row.is_deep() and cell.test != "decode"),
        "Decode of 4 to 64 sequences": those(lambda cell: bool(cell.row.sequences)),
    }
    for cell in cells:
        if kind := cell.row.set_apart_as():
            kinds.setdefault(f"Set apart: {kind}", []).append(cell)

    def line(kind: str, own: list[Cell]) -> list[str]:
        worst, best = min(own, key=Cell.ratio), max(own, key=Cell.ratio)
        mean = worst.ratio() and geometric_mean(map(Cell.ratio, own))
        return [kind, str(len(own)), shown(mean), worst.named(), best.named()]

    head = ["Cells", "Count", "Geometric mean", "Worst cell", "Best cell"]
    return table(head, (line(kind, own) for kind, own in kinds.items() if own))


def matrix(cells: list[Cell], tests: list[str], describe: bool) -> str:
    """A line for each row that has one of the tests."""
    figures = {(cell.row, cell.test): cell.figures() for cell in cells if cell.test in tests}

    def line(row: Row) -> list[str]:
        how = f"{row.settings} {row.options}".strip()
        model = f"{row.model.preset.title}, {row.model.weights}" + (f", `{how}`" if how else "")
        return [f"`{row.name}`", *[model] * describe, *(figures.get((row, test), "") for test in tests)]

    head = ["Row", *["Model"] * describe, *(test.capitalize() for test in tests)]
    return table(head, map(line, dict.fromkeys(row for row, _ in figures)))


def markdown(rows: list[Row], results: Results) -> str:
    cells = [cell for row in rows if row.name in results for cell in cells_of(row, results)]
    # Without the peer's rate, a cell says nothing of gyre.
    compared = [cell for cell in cells if cell.peer]
    usual = ["prefill 512", "prefill 16", "decode"]
    batched = list(dict.fromkeys(cell.test for cell in cells if cell.row.sequences))
    others = {cell.test for cell in cells} - {*usual, *batched}
    tables = [
        by_model([cell for cell in compared if not cell.row.set_apart_as()]),
        by_kind(compared),
        matrix(cells, usual, describe=True),
        matrix(cells, sorted(others, key=lambda test: -int(test.split()[1])), describe=False),
        matrix(cells, batched, describe=True),
    ]
    return "\n\n".join(filter(None, tables))
