"""Storage in an S3 bucket. Only plain S3 calls are made, so any compatible server will do."""

from __future__ import annotations

import io
import math
import os
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from urllib.parse import urlsplit
from xml.etree.ElementTree import ParseError

import urllib3
from minio import Minio
from minio.commonconfig import ComposeSource
from minio.error import MinioException, S3Error
from minio.helpers import ObjectWriteResult, check_bucket_name

from offramp_service.base.errors import BadSetting, DiskFull, Outage, disk_errors
from offramp_service.base.settings import spell
from offramp_service.storage import s3_access
from offramp_service.storage.base import Entry, Storage, Stretch

_PART_BYTES = 8 * 2**20
_LEAST_PART_BYTES = 5 * 2**20
_MAX_PARTS = 10_000
_PARALLEL_PARTS = 3
_FULL = ("XMinioStorageFull", "XMinioAdminBucketQuotaExceeded", "QuotaExceeded")
_REFUSED = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "AccessDenied")


class S3Storage(Storage):
    def __init__(self, url: str, endpoint: str | None, credentials: str = "keys") -> None:
        self._bucket, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix.strip('/')}/".lstrip("/")
        try:
            check_bucket_name(self._bucket)
            if self._prefix and {"", ".", ".."} & set(self._prefix[:-1].split("/")):
                raise ValueError("its prefix cannot have an empty part, '.' or '..'")
        except ValueError as error:
            raise BadSetting(f"{spell('storage_url')}: {error}.") from None
        endpoint = endpoint or "https://s3.amazonaws.com"
        self._client = Minio(
            endpoint=urlsplit(endpoint).netloc,
            secure=endpoint.startswith("https:"),
            credentials=s3_access.credentials(credentials),
            region=s3_access.region(),
            http_client=s3_access.http_client(endpoint),
        )

    def put(self, key: str, data: bytes) -> None:
        with self._errors():
            result = self._client.put_object(
                bucket_name=self._bucket,
                object_name=self._prefix + key,
                data=io.BytesIO(data),
                length=len(data),
                content_type=_content_type(key),
            )
        self._confirm(key, result)

    def put_file(self, key: str, path: Path) -> None:
        with disk_errors("its data folder"), self._errors():
            result = self._client.fput_object(
                bucket_name=self._bucket,
                object_name=self._prefix + key,
                file_path=str(path),
                content_type=_content_type(key),
                part_size=max(_PART_BYTES, math.ceil(path.stat().st_size / _MAX_PARTS)),
                num_parallel_uploads=_PARALLEL_PARTS,
            )
        self._confirm(key, result)

    def join(self, key: str, path: Path, held: Iterable[Stretch]) -> None:
        size, gaps = path.stat().st_size, f"{key}.gaps/"
        parts = list(_parts(size, held, gaps))
        own = [part for part in parts if part.key.startswith(gaps)]
        # What lies between the stretches is written twice, so it must be the lesser share.
        if len(parts) > _MAX_PARTS or 2 * sum(part.size for part in own) >= size:
            return self.put_file(key, path)
        with disk_errors("its data folder"), path.open("rb") as file:
            for part in own:
                self.put(part.key, os.pread(file.fileno(), part.size, part.position))
        sources = [
            ComposeSource(self._bucket, self._prefix + p.key, offset=p.offset, length=p.size)
            for p in parts
        ]
        with self._errors():
            try:
                result = self._client.compose_object(
                    bucket_name=self._bucket, object_name=self._prefix + key, sources=sources
                )
                self._confirm(key, result)
            except S3Error:  # Not every server has UploadPartCopy: Google's lacks it.
                self.put_file(key, path)
        return self.delete(gaps)

    def delete(self, key: str) -> None:
        keys = [entry.key for entry in self._list(key)] if key.endswith("/") else [key]
        with self._errors():
            for each in keys:
                self._client.remove_object(
                    bucket_name=self._bucket, object_name=self._prefix + each
                )

    def location(self, key: str) -> str:
        return f"s3://{self._bucket}/{self._prefix}{key}"

    def _confirm(self, key: str, result: ObjectWriteResult) -> None:
        # S3 answers 200 before it has joined an upload's parts, and reports a failure in the
        # body. The client takes that for a success without an ETag.
        if not result.etag:
            raise Outage(f"The storage accepted {self.location(key)}, and then failed to store it.")

    def _list(self, prefix: str) -> Iterator[Entry]:
        with self._errors():
            for item in self._client.list_objects(
                bucket_name=self._bucket, prefix=self._prefix + prefix, recursive=True
            ):
                if item.object_name and item.last_modified:
                    key = item.object_name.removeprefix(self._prefix)
                    yield Entry(key, item.size or 0, item.last_modified.timestamp())

    def _read(self, key: str, offset: int, block_bytes: int) -> Generator[bytes]:
        with self._errors():
            try:
                response = self._client.get_object(
                    bucket_name=self._bucket, object_name=self._prefix + key, offset=offset
                )
            except S3Error as error:
                # Amazon tells that a key is absent only to those who may list the whole bucket.
                is_hidden = error.code == "AccessDenied" and self._first(key) != key
                if is_hidden or error.code in ("NoSuchKey", "NoSuchBucket"):
                    raise FileNotFoundError(key) from None
                raise
            try:
                yield from response.stream(block_bytes)
            finally:
                response.close()
                response.release_conn()

    def _first(self, prefix: str) -> str | None:
        found = self._client.list_objects(bucket_name=self._bucket, prefix=self._prefix + prefix)
        return next((str(item.object_name).removeprefix(self._prefix) for item in found), None)

    def _ensure_bucket(self) -> None:
        try:
            self._first("")  # Asking for the bucket itself needs a right to all of it.
        except S3Error as error:
            if error.code != "NoSuchBucket":
                raise
            self._client.make_bucket(bucket_name=self._bucket)

    def _create(self) -> None:
        with self._errors():
            try:
                self._ensure_bucket()
            except S3Error as error:
                if error.code in _REFUSED:
                    raise BadSetting(
                        f"The S3 server refused the bucket {self._bucket!r} ({error.code}). Check "
                        "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or the role, their policy, "
                        f"AWS_REGION and {spell('storage_url')}."
                    ) from None
                if error.code != "BucketAlreadyOwnedByYou":
                    raise

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except S3Error as error:
            if error.code in _FULL:
                raise DiskFull(f"The storage at {self.location('')} is full.") from None
            raise Outage(f"The storage answered {error.code}: {error.message}") from None
        except ParseError:
            raise Outage("The storage broke off its answer.") from None
        except (MinioException, urllib3.exceptions.HTTPError) as error:
            reason = getattr(error, "reason", None) or error
            raise Outage(f"The storage is out of reach: {reason}") from None


def _parts(size: int, held: Iterable[Stretch], gaps: str) -> Iterator[Stretch]:
    """Cover a file with parts that S3 can join. Those that nothing holds get keys in `gaps`."""

    def between(start: int, end: int) -> Iterator[Stretch]:
        count = max(1, (end - start) // _PART_BYTES)
        edges = {start + (end - start) * index // count for index in range(count + 1)}
        return (Stretch(at, to - at, f"{gaps}{at}", 0) for at, to in pairwise(sorted(edges)))

    done = 0
    for each in sorted(held):
        end = each.position + each.size
        start = max(each.position, done + _LEAST_PART_BYTES * (each.position > done))
        if end - start >= _LEAST_PART_BYTES:
            yield from between(done, start)
            yield Stretch(start, end - start, each.key, each.offset + start - each.position)
            done = end
    yield from between(done, size)


def _content_type(key: str) -> str:
    return "application/json" if key.endswith(".json") else "application/octet-stream"
