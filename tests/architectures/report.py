"""What a sweep prints, and the page of the docs that it writes."""

import re
import textwrap
from collections import Counter
from importlib.metadata import version

from tests.architectures.judging import Result
from tests.architectures.sweep import Record

_TITLES = {
    "transformers": "Transformers",
    "timm": "timm",
    "torchvision": "torchvision",
    "generation": "Generation",
}


def line(record):
    if record.cannot_run:
        return f"{record.name}: PyTorch cannot run it. {record.cannot_run}"
    results = {"Offramp": record.offramp, "stock": record.stock}
    parts = [f"{by} {each.outcome} in {each.seconds:.0f} s" for by, each in results.items() if each]
    detail = record.offramp.detail[:300] if record.offramp else ""
    return f"{record.name}: {', '.join(parts)}. {detail}".strip()


def faults(records):
    found = []
    for record in records:
        ours, theirs = (each and each.outcome for each in (record.offramp, record.stock))
        if ours == "wrong" or (ours, theirs) == ("refused", "right"):
            found.append(f"Fault: {line(record)}")
    return found


def _by_library(records):
    for library, title in _TITLES.items():
        if own := [each for each in records if each.name.startswith(f"{library}/")]:
            yield title, sorted(own, key=lambda each: each.name)


def totals(records):
    rows = [
        "| Library | Tried | PyTorch runs | Exporter | Right | Narrow | Refused | Wrong |",
        "|---|---|---|---|---|---|---|---|",
    ]
    for title, own in _by_library(records):
        running = [each for each in own if not each.cannot_run]
        head = f"{title} | {len(own)} | {len(running)}"
        for exporter in ("Offramp", "Stock"):
            results = filter(None, (getattr(each, exporter.lower()) for each in running))
            counts = Counter(result.outcome for result in results)
            cells = " | ".join(str(counts[o]) for o in ("right", "narrow", "refused", "wrong"))
            share = f", run on {counts.total()}" if counts.total() < len(running) else ""
            rows.append(f"| {head} | {exporter}{share} | {cells} |")
            head = "| |"
            if not any(each.stock for each in running):
                break
    return "\n".join(rows)


def page(records):
    """All of docs/reference/supported.md."""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    parts = [
        "# Supported architectures",
        f"`make test-architectures` wrote this page, with {libraries}. "
        "[Coverage](coverage.md) has the method, and says what each word means.",
        totals(records),
        pace(records),
    ]
    for title, own in _by_library(records):
        rows = ["| Name | Inputs | Offramp | Other sizes of | Seconds | Stock | Seconds |"]
        rows += ["|---" * 7 + "|", *(_row(each) for each in own if not each.cannot_run)]
        parts += [f"## {title}", "\n".join(rows)]
        if others := [f"`{each.name.partition('/')[2]}`" for each in own if each.cannot_run]:
            parts.append(
                textwrap.fill(
                    f"PyTorch did not run {', '.join(others)}.", 100, break_on_hyphens=False
                )
            )
    return "\n\n".join(parts) + "\n"


def pace(records):
    both = [each for each in records if each.offramp and each.stock]
    quick = sum(each.offramp.seconds <= max(30, 3 * each.stock.seconds) for each in both)
    return f"For {quick} of {len(both)}, Offramp took at most 30 s or three times as long as stock."


def _row(record):
    def cells(result):
        return [result.outcome, f"{result.seconds:.0f}"] if result else ["", ""]

    outcome, seconds = cells(record.offramp)
    takes = ", ".join(record.offramp.takes if record.offramp else ())
    ours = [f"`{record.name.partition('/')[2]}`", ", ".join(record.inputs), outcome, takes, seconds]
    return f"| {' | '.join([*ours, *cells(record.stock)])} |"


def records_in(page):
    """What `page` has written, but for the reasons."""

    def result(outcome, seconds, takes=""):
        return Result(outcome, "", float(seconds), re.findall(r"\w+", takes)) if outcome else None

    for library, title in _TITLES.items():
        section = page.partition(f"\n## {title}\n")[2].partition("\n## ")[0]
        table, _, others = section.partition("PyTorch did not run")
        for row in re.findall(r"^\| `(.+) \|$", table, re.MULTILINE):
            name, inputs, ours, takes, seconds, *stock = map(str.strip, row.split("|"))
            results = result(ours, seconds, takes), result(*stock)
            yield Record(f"{library}/{name[:-1]}", "", tuple(inputs.split(", ")), *results)
        for name in re.findall(r"`(.+?)`", others):
            yield Record(f"{library}/{name}", "The table says so.")
