"""The settings of `offramp serve` and `offramp worker`. Each is a flag and a variable."""

from __future__ import annotations

import ipaddress
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar
from urllib.parse import urlsplit

import platformdirs
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    FilePath,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from offramp_service.base.errors import BadSetting


@dataclass(frozen=True)
class HostPort:
    host: str
    port: int

    @staticmethod
    def parse(text: str) -> HostPort:
        match = re.fullmatch(r"(?:\[([^\]]+)\]|([^:/\s\[\]]+)):([0-9]{1,5})", text.strip())
        if not match or int(match[3]) > 65535:
            raise ValueError(f"{text!r} is not HOST:PORT, such as 127.0.0.1:50051 or [::1]:50051")
        return HostPort(match[1] or match[2], int(match[3]))

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host).is_loopback
        except ValueError:
            return self.host == "localhost"

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _address(value: object) -> object:
    return HostPort.parse(value) if isinstance(value, str) else value


def _words(value: object) -> object:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _urls(value: object) -> object:
    text = " ".join(value) if isinstance(value, tuple | list) else str(value)
    urls = re.split(r",?\s+|,(?=https?://)", text.strip(", "))
    for url in filter(None, urls):
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0:
            raise ValueError("each must be an http:// or https:// URL")
    return list(dict.fromkeys(filter(None, urls)))


def _lower(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


def _absolute(path: Path) -> Path:
    return path.expanduser().absolute()


_Seconds = Annotated[float, Field(gt=0, le=10**9)]
_Size = Annotated[ByteSize, Field(gt=0, lt=2**62)]
_Count = Annotated[int, Field(ge=1, le=10**6)]


class Settings(BaseSettings):
    """What every process needs. A worker needs no more."""

    model_config = SettingsConfigDict(
        env_prefix="OFFRAMP_", env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    data_dir: Annotated[Path, AfterValidator(_absolute)] = Field(
        default_factory=lambda: platformdirs.user_data_path("offramp") / "server"
    )
    """Holds working files, and by default the database and the storage."""
    database_url: SecretStr | None = None
    """postgresql://USER:PASSWORD@HOST/NAME. The default is SQLite in the data folder."""
    storage_url: str | None = None
    """s3://BUCKET/PREFIX or a folder. The default is a folder in the data folder."""
    s3_endpoint: str | None = None
    """http://HOST:PORT or https://HOST of the S3 server. The default is Amazon's."""
    s3_credentials: Annotated[Literal["keys", "role"], BeforeValidator(_lower)] = "keys"
    """keys, from the AWS_ variables; or role: a web identity, an ECS task's or an instance's."""
    workers: int = Field(default=1, ge=0, le=256)
    """How many jobs this process runs at once."""
    pool: str | None = Field(default=None, pattern=r"^[A-Za-z0-9-]{1,63}$")
    """A name for this kind of worker, with which its pool's name begins."""
    allowed_factories: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_words)] = ()
    """Factories that named architectures may call, such as 'torchvision.models:*', by commas."""
    allowed_packages: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_words)] = ()
    """Packages to install for jobs at the trainer's version, such as 'transformers,lab-*'."""
    package_index: SecretStr | None = None
    """The URL of the index to install them from, or a folder of wheels. The default is PyPI."""
    environments_bytes: _Size = ByteSize(20 * 2**30)
    """How much disk the installed packages may take."""
    warm_start: bool = True
    """Import the libraries for jobs at once, and not when the first job needs them."""
    job_seconds: _Seconds | None = None
    """How long a job's process may run."""
    job_memory_bytes: _Size | None = None
    """How much memory a job may use, such as 16GiB."""
    job_input_bytes: _Size | None = None
    """The largest snapshot that a job may put on the disk."""
    job_output_bytes: _Size | None = None
    """How much a job may write."""
    job_processes: _Count | None = None
    """How many processes a job may have."""
    job_threads: _Count | None = None
    """How many threads a job computes with."""
    max_attempts: _Count = 5
    """A job fails after this many deaths of its worker, or ten times as many other setbacks."""
    worker_timeout_seconds: _Seconds = 20
    """A worker that is silent this long counts as dead, and its jobs move."""
    drain_seconds: float = Field(default=60, ge=0, le=10**9)
    """How long running jobs get after SIGTERM, before they return to the queue."""
    snapshot_seconds: _Seconds = 7 * 24 * 3600
    """How long the snapshot of a failed or cancelled job is kept for a retry."""
    event_seconds: _Seconds = 7 * 24 * 3600
    """How long events are kept, and so for how long a webhook is tried."""
    startup_seconds: float = Field(default=30, ge=0, le=10**9)
    """How long the start waits for the database and the storage."""
    metrics_listen: Annotated[HostPort | None, NoDecode, BeforeValidator(_address)] = None
    """HOST:PORT at which to serve /metrics and /health over HTTP."""
    log_format: Annotated[Literal["auto", "text", "json"], BeforeValidator(_lower)] = "auto"
    """text, json, or auto: text on a terminal and else json."""
    log_level: Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(_lower)] = (
        "info"
    )
    """debug, info, warning or error."""

    @field_validator("allowed_factories")
    @classmethod
    def _check_factories(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if ":" not in pattern and not pattern.endswith("*"):
                raise ValueError(f"{pattern!r} can match no package.module:function")
        return patterns

    @field_validator("allowed_packages")
    @classmethod
    def _check_packages(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        for pattern in patterns:
            if not re.fullmatch(r"[A-Za-z0-9*?._-]+", pattern):
                raise ValueError(f"{pattern!r} is not a package's name, with or without wildcards")
        return patterns

    @field_validator("package_index")
    @classmethod
    def _check_index(cls, index: SecretStr | None) -> SecretStr | None:
        if index is None or re.match(r"https?://[^/]", index.get_secret_value()):
            return index
        folder = _absolute(Path(index.get_secret_value().removeprefix("file://")))
        if not folder.is_dir():
            raise ValueError("it must be an http:// or https:// URL, or a folder that exists")
        return SecretStr(str(folder))

    @field_validator("database_url")
    @classmethod
    def _check_database(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not re.match(r"postgres(ql)?(\+psycopg)?://", url.get_secret_value()):
            raise ValueError("it must begin with postgresql://. Leave it out for SQLite")
        return url

    @field_validator("storage_url")
    @classmethod
    def _check_storage(cls, url: str | None) -> str | None:
        if url and "://" in url and not re.match(r"s3://[^/]|file:///", url):
            raise ValueError("it must be s3://BUCKET/PREFIX or the path of a folder")
        return url

    @field_validator("s3_endpoint")
    @classmethod
    def _check_endpoint(cls, url: str | None) -> str | None:
        if url and not re.fullmatch(r"https?://[^/@\s]+/?", url):
            raise ValueError("it must be http://HOST:PORT or https://HOST, with no path")
        if url and urlsplit(url).port == 0:
            raise ValueError("its port cannot be 0")
        return url

    @model_validator(mode="after")
    def _check_bucket(self) -> Self:
        if self.s3_endpoint and not (self.storage_url or "").startswith("s3://"):
            raise ValueError(
                f"{spell('s3_endpoint')} is set, but {spell('storage_url')} names no bucket. "
                "Set it to s3://BUCKET/PREFIX"
            )
        return self


class ServeSettings(Settings):
    listen: Annotated[HostPort, NoDecode, BeforeValidator(_address)] = HostPort("127.0.0.1", 50051)
    """HOST:PORT of the gRPC API. Port 0 takes a free one."""
    web_listen: Annotated[HostPort | None, NoDecode, BeforeValidator(_address)] = None
    """HOST:PORT of the web page, which has the API's tokens and certificate."""
    public_address: str = ""
    """The API's address as the page shows it to users. The default is the page's own host."""
    webhook: Annotated[tuple[SecretStr, ...], NoDecode, BeforeValidator(_urls)] = ()
    """A URL to post every event to. Repeat the flag for more, or put commas between them."""
    webhook_secret: SecretStr | None = None
    """What webhooks are signed with. Like the token, it is no flag."""
    token: SecretStr | None = None
    """A token with every right. It is no flag, since other users can read a command line."""
    tokens_file: FilePath | None = None
    """A file with ROLE TOKEN on each line. It is read again when it changes."""
    tls_cert: FilePath | None = None
    """The server's certificate chain, in PEM."""
    tls_key: FilePath | None = None
    """The server's private key, in PEM."""
    tls_client_ca: FilePath | None = None
    """Accept only clients with a certificate from this authority."""
    allow_plaintext: bool = False
    """Listen beyond loopback without TLS."""
    shard_timeout_seconds: _Seconds = 1800
    """A sharded job fails if no further rank's part arrives for this long."""
    lease_seconds: _Seconds = 6 * 3600
    """How long uploaded chunks wait for their job."""
    min_free_bytes: Annotated[ByteSize, Field(ge=0)] = ByteSize(256 * 2**20)
    """Uploads are refused while a disk has less room, so that accepted jobs can finish."""

    @model_validator(mode="after")
    def _check_tls(self) -> Self:
        if bool(self.tls_cert) != bool(self.tls_key) or (self.tls_client_ca and not self.tls_cert):
            raise ValueError(f"TLS needs both {spell('tls_cert')} and {spell('tls_key')}")
        for name, address in (("listen", self.listen), ("web_listen", self.web_listen)):
            if address and not (self.tls_cert or address.is_loopback or self.allow_plaintext):
                raise ValueError(
                    f"{spell(name)} is {address}, where tokens and models would cross the "
                    f"network unencrypted. Give {spell('tls_cert')} and {spell('tls_key')}, or "
                    f"{spell('allow_plaintext')} if you trust that network"
                )
        return self

    @model_validator(mode="after")
    def _check_webhooks(self) -> Self:
        secret = self.webhook_secret.get_secret_value().strip() if self.webhook_secret else ""
        if self.webhook and not re.fullmatch(r"(whsec_)?[A-Za-z0-9+/]{16,}={0,2}", secret):
            raise ValueError(
                f"{spell('webhook')} needs {variable('webhook_secret')}: `whsec_` and at least 12 "
                'random bytes in base64. Make one with: echo "whsec_$(openssl rand -base64 32)"'
            )
        return self


S = TypeVar("S", bound=Settings)


def load(kind: type[S], flags: dict[str, Any]) -> S:
    """Read the settings: a flag that was given, else its variable, else its default."""
    try:
        return kind(**{name: value for name, value in flags.items() if value not in (None, ())})
    except ValidationError as error:
        # pydantic's own text repeats the value, which may be a secret.
        problems = [
            (f"{spell(str(problem['loc'][0]))}: " if problem["loc"] else "")
            + problem["msg"].removeprefix("Value error, ")
            for problem in error.errors()
        ]
        raise BadSetting(os.linesep.join(f"{problem}." for problem in problems)) from None


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def variable(name: str) -> str:
    return f"OFFRAMP_{name.upper()}"


def spell(name: str) -> str:
    """A setting as the operator knows it."""
    return f"{flag(name)} ({variable(name)})"
