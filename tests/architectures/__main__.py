"""`make test-architectures`. It fails if a file is wrong, or the stock exporter does better."""

import fnmatch
import gc
import random
import sys
from pathlib import Path

import click

from offramp_service.entry import warm_up
from tests.architectures import report
from tests.architectures.catalogue import LIBRARIES
from tests.architectures.sweep import EXPORTERS, Records, sweep


@click.command()
@click.argument("patterns", nargs=-1)
@click.option("--records", "folder", default="build/architectures", help="Where it resumes from.")
@click.option("--sample", type=int, help="Take only this many, drawn with the seed.")
@click.option("--seed", default=0)
@click.option("--again", multiple=True, help="Repeat Offramp's exports that had this outcome.")
@click.option("--only", type=click.Choice([*EXPORTERS, "build"]), help="Leave the rest for later.")
@click.option("--processes", default=2)
@click.option("--page", type=click.Path(path_type=Path), help="Write the table to this file.")
@click.option("--update", is_flag=True, help="Keep the rows that the page has.")
def main(patterns, folder, sample, seed, again, only, processes, page, update):
    """Export the architectures that match PATTERNS, such as 'timm/*', or all of them."""
    warm_up()
    gc.freeze()
    patterns = patterns or ["*/*"]
    builders = {
        f"{library}/{name}": build
        for library, listed in LIBRARIES.items()
        if any(fnmatch.fnmatch(library, pattern.partition("/")[0]) for pattern in patterns)
        for name, build in listed().items()
        if any(fnmatch.fnmatch(f"{library}/{name}", pattern) for pattern in patterns)
    }
    # In a random order, a sweep that was stopped is a fair sample too.
    names = random.Random(seed).sample(list(builders), len(builders))[:sample]
    records = Records(folder)
    kept = list(report.records_in(page.read_text())) if update else []
    for record in (each for each in kept if not records.path(each.name).exists()):
        records.save(record)
    for record in map(records.__getitem__, names):
        if record.offramp and record.offramp.outcome in again:
            record.offramp = None
            records.save(record)
    exporters = [each for each in EXPORTERS if only in (None, each)]
    done = []
    for record in sweep({name: builders[name] for name in names}, records, exporters, processes):
        done.append(record)
        print(report.line(record), flush=True)
    print(report.totals(done), report.pace(done), sep="\n")
    if page:
        page.write_text(report.page([records[name] for name in {*names, *(e.name for e in kept)}]))
    if faults := report.faults(done):
        sys.exit("\n".join(faults))


main()
