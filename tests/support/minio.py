"""A real MinIO server on loopback."""

import http.client
import os
import secrets
from contextlib import closing

import minio

from tests.support.processes import Daemon, free_port, program


class Minio(Daemon):
    def __init__(self, folder):
        self._program = program("minio")
        super().__init__(folder)
        self.address = f"127.0.0.1:{free_port()}"
        self.endpoint = f"http://{self.address}"
        self.access_key, self.secret_key = secrets.token_hex(8), secrets.token_hex(16)

    def spawn(self):
        env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "MINIO_ROOT_USER": self.access_key,
            "MINIO_ROOT_PASSWORD": self.secret_key,
            "MINIO_BROWSER": "off",
            "MINIO_UPDATE": "off",
        }
        command = [self._program, "server", "--quiet", "--address", self.address]
        return self.popen([*command, self.folder / "data"], env=env)

    def is_ready(self):
        try:
            with closing(http.client.HTTPConnection(self.address, timeout=5)) as connection:
                connection.request("GET", "/minio/health/cluster")
                return connection.getresponse().status == 200
        except OSError:
            return False

    def new_bucket(self):
        """The variables that point a server at a bucket that does not exist yet."""
        return {
            "OFFRAMP_STORAGE_URL": f"s3://test-{secrets.token_hex(6)}/exports",
            "OFFRAMP_S3_ENDPOINT": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }

    def client(self):
        return minio.Minio(
            endpoint=self.address,
            access_key=self.access_key,
            secret_key=self.secret_key,
            secure=False,
        )
