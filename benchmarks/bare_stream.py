"""The floor for an upload: one gRPC stream, hashed and written to a file, and nothing else."""

from __future__ import annotations

import hashlib
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc

_MESSAGE_BYTES = 2**20


@contextmanager
def receiver(target: Path) -> Iterator[Callable[[Path, str], object]]:
    """Gives a function that sends a file, by the method `write` or `write_and_sync`."""
    command = [sys.executable, "-m", __name__, str(target)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        address = f"127.0.0.1:{int(process.stdout.readline())}"
        with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:

            def send(source: Path, method: str) -> object:
                with source.open("rb") as file:
                    pieces = iter(lambda: file.read(_MESSAGE_BYTES), b"")
                    return channel.stream_unary(f"/bare/{method}", bytes, bytes)(pieces)

            yield send


def _serve(target: Path) -> None:
    def handler(*, sync: bool) -> grpc.RpcMethodHandler[bytes, bytes]:
        def write(pieces: Iterator[bytes], context: object) -> bytes:
            digest = hashlib.sha256()
            with target.open("wb") as file:
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
                if sync:
                    os.fsync(file.fileno())
            return digest.digest()

        return grpc.stream_unary_rpc_method_handler(write)

    methods = {"write": handler(sync=False), "write_and_sync": handler(sync=True)}
    handlers = [grpc.method_handlers_generic_handler("bare", methods)]
    server = grpc.server(ThreadPoolExecutor(1), handlers)
    print(server.add_insecure_port("127.0.0.1:0"), flush=True)
    server.start()
    sys.stdin.read()


if __name__ == "__main__":
    _serve(Path(sys.argv[1]))
