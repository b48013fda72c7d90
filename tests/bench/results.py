"""Reduces samples to medians, and prints them as Markdown."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import median

from .measure import ALONE, BASELINE, HAMI, REPORTING, Column, Sample
from .rows import Row, Section, Target

# Rarer queries, such as the look at NVML once a second, stay in the limiter's own cost.
FEWEST_QUERIES = 0.001


@dataclass(frozen=True)
class Cell:
    """For the baseline, the whole figure; for any other column, what it adds to that."""

    median: float
    spread: float
    # From the fastest sample on each side, which the machine's other work disturbed least.
    fastest: float
    queries: dict[str, float]
    query_ns: float
    capped: bool
    direct: bool

    @property
    def own(self) -> float:
        return self.median - self.query_ns


Results = dict[Row, dict[str, Cell]]


def added_queries(sample: Sample, baseline: Sample) -> dict[str, float]:
    added = {
        name: count - baseline.queries_per_operation.get(name, 0)
        for name, count in sample.queries_per_operation.items()
    }
    return {name: count for name, count in added.items() if count >= FEWEST_QUERIES}


def summarise(
    row: Row, samples: dict[str, list[Sample]], query_times: dict[str, float]
) -> dict[str, Cell]:
    cells = {}
    for name, own in samples.items():
        pairs = list(zip(own, samples[BASELINE], strict=True))
        figures = [a.figure(row) - (0 if name == BASELINE else b.figure(row)) for a, b in pairs]
        middle = median(figures)
        least, least_baseline = (
            min(s.figure(row) for s in side) for side in zip(*pairs, strict=True)
        )
        queries = added_queries(*pairs[-1]) if row.section.unit == "ns" else {}
        cells[name] = Cell(
            median=middle,
            spread=median(abs(figure - middle) for figure in figures),
            fastest=least - (0 if name == BASELINE else least_baseline),
            queries=queries,
            query_ns=sum(count * query_times.get(query, 0) for query, count in queries.items()),
            capped=all(sample.capped for sample in own),
            direct=all(sample.direct for sample in own),
        )
    return cells


def number(value: float, sign: str = "") -> str:
    return f"{value:{sign},.{1 if abs(value) < 100 else 0}f}"


def table(heading: str, header: list[str], lines: Iterable[list[str]]) -> Iterator[str]:
    if body := list(lines):
        yield f"### {heading}\n"
        for line in header, ["---"] * len(header), *body:
            yield f"| {' | '.join(line)} |"
        yield ""


def figures_line(label: str, cells: dict[str, Cell], names: list[str]) -> list[str]:
    line = [label]
    for name in names:
        cell, sign = cells.get(name), "" if name == BASELINE else "+"
        line.append(f"{number(cell.median, sign)} ±{number(cell.spread)}" if cell else "failed")
    line.append(number(cells[ALONE].fastest, "+"))
    if theirs := cells.get(HAMI):
        is_clear = theirs.median > max(1, 2 * theirs.spread)
        line.append(f"{max(0, cells[ALONE].median) / theirs.median:.2g}" if is_clear else "")
    elif HAMI in names:
        line.append("")
    return line


def queries_lines(results: Results, ours: list[str]) -> Iterator[list[str]]:
    for row, cells in results.items():
        if row.section in (Section.BLOCKS, Section.CALLS, Section.GROWTH):
            alike: dict[tuple[str, str], list[str]] = {}
            for name in (name for name in ours if cells[name].queries):
                counts = (f"{count:,.4g} `{query}`" for query, count in cells[name].queries.items())
                alike.setdefault((", ".join(counts), number(cells[name].query_ns)), []).append(name)
            for (queries, nanoseconds), names in alike.items():
                own = ", ".join(f"{name} {number(cells[name].own)}" for name in names)
                # Among thousands of queries, the error in their time is larger than what is left.
                yield [row.name, queries, nanoseconds, "" if row.section is Section.GROWTH else own]


def growth(row: Row, name: str, results: Results) -> float | None:
    """The whole cost of a call, queries and all, as a multiple of that in the smaller row.

    From the fastest samples, because the two rows are not measured side by side.
    """
    if row.smaller is None or row.smaller not in results:
        return None
    small, large = (results[size] for size in (row.smaller, row))
    return (large[BASELINE].fastest + large[name].fastest) / (
        small[BASELINE].fastest + small[name].fastest
    )


def verdict(missed: int, judged: int) -> str:
    return f"**missed** in {missed} of {judged}" if missed else "held"


def growth_lines(results: Results, ours: list[str]) -> Iterator[list[str]]:
    for row in results:
        factors = [factor for name in ours if (factor := growth(row, name, results))]
        if row.target and factors:
            missed = sum(factor > row.target.most for factor in factors)
            shown = (f"{factor:.1f}×" for factor in factors)
            yield [row.name, *shown, f"{row.target.most}×", verdict(missed, len(factors))]


def growth_target_line(target: Target, results: Results, ours: list[str]) -> list[str]:
    factors = {
        f"{row.name} ({name})": factor
        for row in results
        for name in ours
        if row.target is target and (factor := growth(row, name, results))
    }
    if not factors:
        return [target.description, "", "not measured", "", ""]
    where, worst = max(factors.items(), key=lambda entry: entry[1])
    missed = sum(factor > target.most for factor in factors.values())
    found = f"{worst:.1f}×"
    return [target.description, f"{target.most}×", found, where, verdict(missed, len(factors))]


def target_line(target: Target, results: Results, ours: list[str]) -> list[str]:
    if target in (Target.GROWTH, Target.REFUSAL):
        return growth_target_line(target, results, ours)
    judged = [
        (row, name, cells[name])
        for row, cells in results.items()
        for name in ours
        if row.target is target
    ]
    if not judged:
        return [target.description, "", "not measured", "", ""]
    if target is Target.LAUNCH:
        hooked = sorted({row.name for row, _, cell in judged if not cell.direct})
        found = f"intercepted: {', '.join(hooked)}" if hooked else "0: not intercepted"
        return [target.description, "0", found, "", "**missed**" if hooked else "held"]
    row, name, worst = max(judged, key=lambda entry: entry[2].own)
    missed = sum(cell.own > target.most for _, _, cell in judged)
    return [
        target.description,
        f"{target.most} {row.section.unit}",
        f"{number(worst.own)} ±{number(worst.spread)} {row.section.unit}",
        f"{row.name} ({name})",
        verdict(missed, len(judged)),
    ]


def markdown(results: Results, columns: list[Column], cpu_timed: set[Row]) -> Iterator[str]:
    names = [column.name for column in columns]
    ours = [column.name for column in columns if column.is_ours]
    header = ["", *names, f"{ALONE}, fastest", *([f"{ALONE} ÷ {HAMI}"] if HAMI in names else [])]
    for section in Section:
        lines = (
            figures_line(row.name + (" (CPU time)" if row in cpu_timed else ""), cells, names)
            for row, cells in results.items()
            if row.section is section
        )
        yield from table(f"{section.heading} ({section.unit})", header, lines)
    yield from table(
        "Driver queries that vramcap adds, per operation",
        ["", "Queries", "Their time (ns)", "Own cost (ns)"],
        queries_lines(results, ours),
    )
    yield from table(
        "Cost per call, as a multiple of that at a tenth the size",
        ["", *ours, "At most", "Target"],
        growth_lines(results, ours),
    )
    # A report buys more than a cap, such as whose block it is, so it is judged by itself.
    for heading, judged in {
        "Targets, against vramcap's own cost": [name for name in ours if name != REPORTING],
        f"The same {REPORTING}": [REPORTING],
    }.items():
        lines = (target_line(target, results, judged) for target in Target)
        yield from table(heading, ["", "At most", "Worst", "Where", "Target"], lines)
