"""How S3 is reached: the credentials, the region and any proxy."""

from __future__ import annotations

import os
import re
import threading
import time
from datetime import UTC, datetime, timedelta
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies_environment, proxy_bypass

import certifi
import urllib3
from minio.credentials.credentials import Credentials
from minio.credentials.providers import IamAwsProvider, Provider, StaticProvider

from offramp_service.base.errors import BadSetting, Outage
from offramp_service.base.settings import spell

_MARGIN = timedelta(minutes=5)
"""minio's own is 10 s, which a clock that is a little behind would miss."""
_RETRY_SECONDS = 10


def region() -> str | None:
    return os.getenv("AWS_REGION") or os.getenv("AWS_DEFAULT_REGION") or None


def http_client(url: str) -> urllib3.PoolManager:
    # The client's own pool waits 300 s and tries six times, which would hide an outage. A MinIO
    # that is starting can leave a request unanswered, so one wait is shorter than the 30 s for
    # which `close` and `flush` bear with no progress.
    options: dict[str, Any] = {
        "maxsize": 32,
        "timeout": urllib3.Timeout(connect=10, read=20),
        "retries": urllib3.Retry(total=1, status_forcelist=(500, 502, 503, 504)),
        "ca_certs": os.getenv("SSL_CERT_FILE") or certifi.where(),
    }
    server, proxy = urlsplit(url), getproxies_environment().get("https")
    if server.scheme != "https" or not proxy or proxy_bypass(server.netloc):
        return urllib3.PoolManager(**options)
    try:
        parsed = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
        headers = urllib3.make_headers(proxy_basic_auth=parsed.auth and unquote(parsed.auth))
        address = f"{parsed.scheme}://{parsed.netloc}"
        return urllib3.ProxyManager(address, proxy_headers=headers, **options)
    except ValueError:
        raise BadSetting("HTTPS_PROXY must be http://HOST:PORT or https://HOST:PORT.") from None


def credentials(source: str) -> Provider:
    """No file and no metadata service is asked unless the operator chose a role."""
    if source == "role":
        return _Role()
    key, secret = os.getenv("AWS_ACCESS_KEY_ID"), os.getenv("AWS_SECRET_ACCESS_KEY")
    if not (key and secret):
        raise BadSetting(
            f"{spell('storage_url')} names a bucket, so AWS_ACCESS_KEY_ID and "
            f"AWS_SECRET_ACCESS_KEY must be set, or {spell('s3_credentials')} must be role."
        )
    return StaticProvider(key, secret, os.getenv("AWS_SESSION_TOKEN") or None)


class _Role(Provider):
    """Renews a role's credentials early, and keeps the old ones for as long as that fails."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: Credentials | None = None
        self._next_try = 0.0

    def retrieve(self) -> Credentials:
        with self._lock:
            held = self._current if self._current and not self._current.is_expired() else None
            if held and not (_ends_soon(held) and time.monotonic() >= self._next_try):
                return held
            try:
                self._current = _fetch()
            except Outage:
                if held is None:
                    raise
            self._next_try = time.monotonic() + _RETRY_SECONDS
            assert self._current is not None
            return self._current


def _ends_soon(held: Credentials) -> bool:
    end = held.expiration
    return end is not None and end.replace(tzinfo=UTC) - _MARGIN < datetime.now(UTC)


def _fetch() -> Credentials:
    if os.getenv("AWS_WEB_IDENTITY_TOKEN_FILE"):
        source, endpoint = "web identity", os.getenv("AWS_ENDPOINT_URL_STS")
        client = http_client(endpoint or f"https://sts.{region()}.amazonaws.com")
    elif any(os.getenv(f"AWS_CONTAINER_CREDENTIALS_{kind}_URI") for kind in ("FULL", "RELATIVE")):
        source, endpoint, client = "container role", None, http_client("")
    else:
        source, endpoint = "instance profile", os.getenv("AWS_EC2_METADATA_SERVICE_ENDPOINT")
        client = http_client("")
    provider = IamAwsProvider(
        custom_endpoint=endpoint and endpoint.rstrip("/"), http_client=client, region=region()
    )
    try:
        return provider.retrieve()
    except (ValueError, KeyError, SyntaxError, OSError, urllib3.exceptions.HTTPError) as error:
        reason = re.sub(r"\?\S+", "", str(error))  # The query holds the identity's token.
        raise Outage(f"The {source} gave no credentials: {reason}") from None
