"""Real servers and small tools that tests of every part share."""

from tests.support.minio import Minio
from tests.support.postgres import Postgres
from tests.support.processes import eventually, free_port, program
from tests.support.server import Server, Worker

__all__ = ["Minio", "Postgres", "Server", "Worker", "eventually", "free_port", "program"]
