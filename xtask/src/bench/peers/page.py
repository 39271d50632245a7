"""The generated part of docs/performance.md, and its chart."""

import html
import itertools
import math
import re

from .setup import ROOT, Row

START, END = "<!-- `cargo xtask bench` writes from here -->", "<!-- to here -->"
CHART = "cpu-ratios.svg"
VERDICTS = {"met": "#2da44e", "ahead, below target": "#bf8700", "slower": "#cf222e"}

METHOD = """\
- The sides take turns with the same threads. A ratio is the median over those turns, and above 1
  dlkern is better. `cargo xtask bench 'CASE'` repeats one.
- On dlkern's side an op is a whole call of its `Tensor` method, which allocates the result. ONNX
  Runtime and ggml run graphs that are built and allocated beforehand, with a small op 64 times in
  one graph, so their figures hold no cost of a call.
- With `copies=N`, each side takes turns among N weights, which then come from memory. Other inputs
  stay in whichever cache holds them.
- ggml has f32 activations throughout, an f16 cache for both 16-bit types, and the better of its plain
  and repacked weights. "Other ops" are beside PyTorch, or ggml for the quantised ones.
- Each model run is a new process on the same GGUF file, with no warm-up but the page cache, and
  llama.cpp has the better of flash attention on and off. `transformers` is warmed up."""


def verdict(row: Row) -> str:
    ratio = round(row.ratio, 2)
    return (
        "met"
        if ratio >= round(row.target, 2)
        else "ahead, below target"
        if ratio >= 1
        else "slower"
    )


def figure(value: float, unit: str) -> str:
    if unit == "ns":
        size, unit = next(
            pair
            for pair in ((1e9, "s"), (1e6, "ms"), (1e3, "µs"), (0, "ns"))
            if value >= pair[0]
        )
        value /= size or 1
    return f"{value:,.{(value < 100) + (value < 10)}f} {unit}"


def cells(row: Row) -> list[str]:
    share = f"{row.share:.0%} of {row.limit}" if row.limit else ""
    peer = f"{figure(row.theirs, row.unit)} ({row.peer})"
    return [
        figure(row.ours, row.unit),
        share,
        peer,
        f"{row.ratio:.2f}x",
        f"{row.target:.2g}x",
        verdict(row),
    ]


def line(row: Row) -> str:
    return "{3:>7} of {4:5} {0:>12} {1:18} {2:32} ".format(*cells(row)) + row.case


def grouped(rows: list[Row]) -> dict[str, list[Row]]:
    return {
        group: [row for row in rows if row.group == group]
        for group in dict.fromkeys(row.group for row in rows)
    }


def table(rows: list[Row]) -> list[str]:
    lines = [
        "| Case | dlkern | Share of limit | Best peer | Ratio | Target | Result |",
        "|---" * 7 + "|",
    ]
    for row in rows:
        *numbers, result = cells(row)
        case = f"`{row.case}`" if "=" in row.case else row.case
        lines.append(
            "| "
            + " | ".join(
                [case, *numbers, f"**{result}**" if result == "slower" else result]
            )
            + " |"
        )
    return [*lines, ""]


def tally(rows: list[Row]) -> str:
    met, ahead, slower = (
        sum(verdict(row) == word for row in rows) for word in VERDICTS
    )
    return f"Of {len(rows)} cases, {met} meet their target, {ahead} are ahead of the best peer but below it, and {slower} are slower."


def short(case: str) -> str:
    """A case without the names of its inputs, and without inputs that repeat one another."""
    words = (
        re.sub(r"^\w+=(?=\w+:)", "", word)
        for word in case.split()
        if not word.startswith(("copies", "causal"))
    )
    return " ".join(word for word, _ in itertools.groupby(words))


def chart(rows: list[Row]) -> str:
    """A bar for each ratio, on a logarithmic axis from 1/4 to 16, with a tick at its target."""
    left, octave, step, width = 340, 80, 15, 880

    def x(ratio: float) -> float:
        return left + octave * (2 + min(max(math.log2(ratio), -2), 4))

    def text(at: float, y: float, words: str, style: str = "") -> str:
        return f'<text x="{at:.0f}" y="{y}" {style}>{html.escape(words)}</text>'

    marks, y = [], 48
    for group, members in grouped(rows).items():
        y += step + 8
        marks.append(text(8, y, group, 'font-weight="bold" font-size="13"'))
        for row in members:
            y += step
            start, end = sorted((x(1), x(row.ratio)))
            marks += [
                text(left - 8, y, short(row.case), 'text-anchor="end"'),
                f'<path d="M{start:.0f} {y - 4}H{max(end, start + 1):.0f}" stroke="{VERDICTS[verdict(row)]}" stroke-width="10"/>',
                f'<path d="M{x(row.target):.0f} {y - 11}v14" stroke="#1f2328" stroke-width="2"/>',
                text(max(end, x(row.target)) + 6, y, f"{row.ratio:.2f}x"),
            ]
    grid = []
    for ratio in (0.25, 0.5, 1, 2, 4, 8, 16):
        grid.append(f'<path d="M{x(ratio):.0f} 54V{y + 8}" stroke="#d0d7de"/>')
        grid.append(text(x(ratio), 48, f"{ratio}x", 'text-anchor="middle"'))
    key = [
        text(
            8,
            20,
            "dlkern against the best peer; a tick marks the target",
            'font-size="13"',
        )
    ]
    for i, (word, colour) in enumerate(VERDICTS.items()):
        key.append(
            text(
                left + (80, 150, 310)[i],
                20,
                f"■ {word}",
                f'fill="{colour}" font-size="13"',
            )
        )
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {y + 16}" font-family="sans-serif" font-size="11" fill="#1f2328">'
    return "\n".join(
        [
            opening,
            '<rect width="100%" height="100%" fill="#fff"/>',
            *key,
            *grid,
            *marks,
            "</svg>",
            "",
        ]
    )


def write(machine: str, rows: list[Row], extras: dict[str, list[Row]]) -> None:
    """`extras` are further runs, by their heading."""
    lines = [
        START,
        "",
        "## CPU",
        "",
        machine,
        "",
        METHOD,
        "",
        tally(rows),
        "",
        f"![Ratios to the best peer]({CHART})",
        "",
    ]
    for group, members in grouped(rows).items():
        lines += [f"### {group}", "", *table(members)]
    for heading, members in extras.items():
        lines += [f"### {heading}", "", tally(members), "", *table(members)]

    path = ROOT / "docs/performance.md"
    path.parent.mkdir(exist_ok=True)
    before, _, rest = (
        path.read_text() if path.exists() else "# Performance\n"
    ).partition(START)
    path.write_text(
        before.rstrip()
        + "\n\n"
        + "\n".join([*lines, END])
        + (rest.partition(END)[2] or "\n")
    )
    (path.parent / CHART).write_text(chart(rows))
    print(f"wrote {path}")
