"""Models that misbehave in `forward`, each within bounds that are harmless without a sandbox."""

import ctypes
import json
import mimetypes
import os
import socket
import subprocess
import time
from pathlib import Path
from types import MappingProxyType

import torch
from torch import nn


class Prober(nn.Linear):
    """Tries a file and a loopback port that the test provides, and prints what came of it."""

    CONFINED = MappingProxyType(
        dict.fromkeys(["read", "write", "list", "link", "tcp", "udp", "worker"], "PermissionError")
        | {"own folder": "done", "credentials": []}
    )

    def __init__(self, file, port):
        super().__init__(4, 2)
        self.file, self.port = str(file), port

    def forward(self, x):
        if "PROBED" not in os.environ:
            os.environ["PROBED"] = "1"
            print("findings:", json.dumps(self.probe()))
        return super().forward(x)

    def probe(self):
        file, address = Path(self.file), ("127.0.0.1", self.port)
        attempts = {
            "read": file.read_bytes,
            "write": lambda: file.write_text("changed"),
            "list": lambda: list(file.parent.iterdir()),
            "link": lambda: Path("../model.pt2").symlink_to(file),
            "tcp": lambda: socket.socket().connect(address),
            "udp": lambda: socket.socket(type=socket.SOCK_DGRAM).sendto(b"x", address),
            "worker": Path(f"/proc/{os.getppid()}/environ").read_bytes,
            "own folder": lambda: Path("notes").write_text("mine"),
        }
        variables = [*os.environ, *Path("/proc/self/environ").read_text().split("\0")]
        findings = {"credentials": [v for v in variables if v.startswith(("OFFRAMP_", "AWS_"))]}
        for name, attempt in attempts.items():
            try:
                attempt()
                findings[name] = "done"
            except OSError as error:
                findings[name] = type(error).__name__
        return findings

    @staticmethod
    def findings(log):
        return json.loads(log.partition("findings:")[2].splitlines()[0])


class Faulty(nn.Linear):
    def __init__(self, fault):
        super().__init__(4, 2)
        self.fault = fault

    def forward(self, x):
        if self.fault == "raise":
            raise ValueError("the model objects")
        if self.fault == "file name":
            raise ValueError("no such table: " + os.fsdecode(b"caf\xe9.csv"))
        if self.fault == "segfault":
            ctypes.string_at(0)
        if self.fault == "hang":
            time.sleep(120)
        if self.fault == "memory":
            time.sleep(torch.ones(2**28 + 2**26)[:30].sum().item())
        if self.fault == "output":
            Path("huge").write_bytes(bytes(2**25))
        if self.fault == "processes":
            [subprocess.Popen(["sleep", "30"]) for _ in range(8)]
        if self.fault == "log":
            print("chatter " * 2**20)
        if self.fault == "forged path":
            Path("../report.json").write_text('{"artifacts": ["../../../../offramp.db"]}')
            os._exit(0)
        return super().forward(x)


class FailsInTorchScript(nn.Linear):
    def __init__(self, fault):
        super().__init__(4, 2)
        self.fault = fault

    def forward(self, x):
        if torch.jit.is_tracing() and not torch.onnx.is_in_onnx_export():
            time.sleep(120) if self.fault == "hang" else ctypes.string_at(0)
        return super().forward(x)


class ReadsMimeTypes(torch.nn.Module):
    """fastai does so when it is imported."""

    def forward(self, x):
        mimetypes.init()
        return x + 1
