"""`make demo`: starts a server, trains a small network, and exports it after every epoch."""

from __future__ import annotations

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnxruntime
import torch
from torch import nn

from offramp import Client, Exporter, Job, JobState, ServerUnavailable

EPOCHS = 5
SIZE = 32


class ShapeNet(nn.Module):
    """The server has never seen this class."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [
            (nn.Conv2d(a, b, 3, padding=1), nn.BatchNorm2d(b), nn.ReLU(), nn.MaxPool2d(2))
            for a, b in ((1, 16), (16, 32), (32, 32))
        ]
        self.features = nn.Sequential(*(layer for block in blocks for layer in block))
        self.head = nn.Linear(32, 3)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = self.head(self.features(image).amax(dim=(2, 3)))
        return logits


def shapes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy pictures of discs, squares and diamonds."""
    labels = torch.randint(3, (count,))
    centre = torch.randint(10, SIZE - 10, (2, count, 1, 1))
    axis = torch.arange(SIZE)
    dx, dy = torch.broadcast_tensors((axis - centre[0]).abs(), (axis[:, None] - centre[1]).abs())
    distances = torch.stack([(dx**2 + dy**2).sqrt(), torch.maximum(dx, dy), dx + dy])
    inside = distances[labels, torch.arange(count)] < torch.randint(5, 10, (count, 1, 1))
    return (inside + 0.5 * torch.randn(count, SIZE, SIZE)).unsqueeze(1), labels


def main(folder: Path) -> None:
    torch.manual_seed(0)
    torch.set_num_threads(max(1, (os.cpu_count() or 2) // 2))  # Leave some for the server.
    images, labels = shapes(3072)
    val_images, val_labels = shapes(512)
    model = ShapeNet()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    board, held_up = Board(), []

    with Exporter(run="demo", monitor="accuracy", mode="max") as exporter:
        exporter.watch(model)
        for epoch in range(EPOCHS):
            model.train()
            for batch in torch.randperm(len(images)).split(64):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
                optimizer.step()
                board.update()
            schedule.step()

            model.eval()
            with torch.no_grad():
                expected = model(val_images)
            accuracy = (expected.argmax(1) == val_labels).float().mean().item()

            began = time.perf_counter()
            job = exporter.submit(model, step=epoch, metrics={"accuracy": accuracy})
            held_up.append(time.perf_counter() - began)
            print(f"epoch {epoch}: accuracy {accuracy:.1%}, submit() {held_up[-1] * 1000:.0f} ms")
            board.follow(job)

    while board.update():
        time.sleep(0.05)
    statuses = list(Client().statuses("demo"))
    if any(status.state is not JobState.SUCCEEDED for status in statuses):
        sys.exit("\n".join(str(status.error) for status in statuses if status.error))

    out = Client().latest("demo").download(folder / "export")
    print(f"\nDownloaded {', '.join(sorted(path.name for path in out.iterdir()))}")
    session = onnxruntime.InferenceSession(out / "model.onnx")
    logits = torch.from_numpy(session.run(None, {"image": val_images.numpy()})[0])
    print(
        f"In onnxruntime: accuracy {(logits.argmax(1) == val_labels).float().mean():.1%}, "
        f"at most {(logits - expected).abs().max():.1e} from PyTorch\n"
    )
    print("epoch   training held up   export took")
    for status, seconds in zip(statuses, held_up, strict=True):
        print(f"{status.step:5} {seconds * 1000:15.1f} ms {sum(status.timings.values()):11.2f} s")
    print("The first call also starts the uploader. Later exports reuse the first one's graph.")
    assert all(status.proof == "trainer" for status in statuses)
    print("Proof: trainer. Every file matched what the model computed in this process.")


class Board:
    """Prints each job's progress. Training does not need this: a failure is logged anyway."""

    def __init__(self) -> None:
        self._shown: dict[Job, set[str]] = {}

    def follow(self, job: Job) -> None:
        self._shown[job] = set()

    def update(self) -> bool:
        """Whether any job is unfinished."""
        for job, shown in list(self._shown.items()):
            status = job.status()
            if (now := f"{status.state} {status.stage}") not in shown:
                shown.add(now)
                print(f"    export of epoch {status.step}: {now}")
            if status.state.is_final:
                del self._shown[job]
        return bool(self._shown)


@contextmanager
def server(folder: Path) -> Iterator[None]:
    """Run `offramp serve` in `folder`, and point this process's clients at it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for name in [name for name in os.environ if name.startswith("OFFRAMP_")]:
        del os.environ[name]
    os.environ["OFFRAMP_ADDRESS"] = address
    os.environ["OFFRAMP_TOKEN"] = secrets.token_hex(16)
    os.environ["OFFRAMP_SPOOL_DIR"] = str(folder / "spool")

    print(f"Starting offramp serve on {address}")
    command = ["offramp", "serve", "--listen", address, "--data-dir", str(folder / "data")]
    with (folder / "server.log").open("w") as log:
        process = subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log)
    try:
        while not is_up():
            if process.poll() is not None:
                sys.exit((folder / "server.log").read_text())
            time.sleep(0.2)
        yield
    finally:
        process.terminate()
        process.wait()


def is_up() -> bool:
    try:
        return bool(Client().workers())
    except ServerUnavailable:
        return False


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="offramp-demo-") as scratch, server(Path(scratch)):
        main(Path(scratch))
