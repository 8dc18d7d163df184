"""Runs architectures in forked processes. Each leaves a record, from which a sweep resumes."""

import multiprocessing
import os
import resource
import signal
import sys
import tempfile
from dataclasses import dataclass
from multiprocessing.connection import wait
from pathlib import Path

import msgspec

from tests.architectures import judging
from tests.architectures.catalogue import VALIDATION
from tests.architectures.judging import Result

EXPORTERS = {"offramp": judging.offramp, "stock": judging.stock}

_FORK = multiprocessing.get_context("fork")
_BUILD_SECONDS, _EXPORT_SECONDS = 60, 300
_MOST_BYTES = 10 * 2**30


@dataclass
class Record:
    name: str
    """As in `transformers/bert`."""
    cannot_run: str = ""
    inputs: tuple[str, ...] = ()
    offramp: Result | None = None
    stock: Result | None = None


class Records:
    def __init__(self, folder):
        self.folder = Path(folder)

    def path(self, name, suffix=".json"):
        path = self.folder / f"{name}{suffix}"
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def __getitem__(self, name):
        path = self.path(name)
        return (
            msgspec.json.decode(path.read_bytes(), type=Record) if path.exists() else Record(name)
        )

    def save(self, record):
        self.path(record.name, ".new").write_bytes(msgspec.json.encode(record))
        self.path(record.name, ".new").replace(self.path(record.name))


def sweep(builders, records, exporters, processes):
    """Yield the record of each architecture, once it has a result of all these exporters."""
    waiting, running = list(builders), {}
    while waiting or running:
        while waiting and len(running) < processes:
            name = waiting.pop(0)
            process = _FORK.Process(
                target=_complete, args=(name, builders[name], records, exporters)
            )
            process.start()
            running[process.sentinel] = name, process
        for sentinel in wait(running):
            name, process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                records.save(Record(name, "building it takes too much time or memory"))
            yield records[name]


def _complete(name, build, records, exporters):
    record = records[name]
    lacking = [each for each in exporters if getattr(record, each) is None]
    if record.cannot_run or (record.inputs and not lacking):
        return
    log = os.open(records.path(name, ".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    for stream in (1, 2):
        os.dup2(log, stream)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    try:
        signal.setitimer(signal.ITIMER_PROF, _BUILD_SECONDS)
        built = build()
        signal.setitimer(signal.ITIMER_PROF, 0)
    except Exception as error:
        records.save(Record(name, " ".join(str(error).split())[:200] or type(error).__name__))
        return
    record.inputs = tuple(built.inputs(VALIDATION[0]))
    for exporter in (each for each in lacking if not (built.generates and each == "stock")):
        setattr(record, exporter, _apart(EXPORTERS[exporter], built))
    records.save(record)


def _apart(exporter, built):
    def export():
        signal.setitimer(signal.ITIMER_PROF, _EXPORT_SECONDS)
        theirs.send(exporter(built, Path(folder)))
        sys.stdout.flush()

    ours, theirs = _FORK.Pipe()
    with tempfile.TemporaryDirectory(prefix="offramp-") as folder:
        process = _FORK.Process(target=export)
        process.start()
        process.join()
    if ours.poll():
        return ours.recv()
    if process.exitcode == -signal.SIGPROF:
        return Result("refused", "It ran out of time.", _EXPORT_SECONDS)
    return Result("refused", f"Its process ended with {process.exitcode}.")
