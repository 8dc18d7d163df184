"""Where chunks, graphs and exports are kept: a folder or an S3 bucket."""

from __future__ import annotations

from pathlib import Path

from offramp_service.base.settings import Settings
from offramp_service.storage.base import Entry, MissingObject, Storage, Stretch
from offramp_service.storage.folder import FolderStorage

__all__ = ["Entry", "FolderStorage", "MissingObject", "Storage", "Stretch", "open_storage"]


def open_storage(settings: Settings) -> Storage:
    url = settings.storage_url or str(settings.data_dir / "storage")
    if url.startswith("s3://"):
        from offramp_service.storage.s3 import S3Storage

        return S3Storage(url, settings.s3_endpoint, settings.s3_credentials)
    return FolderStorage(Path(url.removeprefix("file://")).expanduser().absolute())
