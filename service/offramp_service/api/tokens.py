"""Tokens, with their roles, runs and names."""

from __future__ import annotations

import codecs
import hashlib
import hmac
import re
import secrets
import tempfile
import time
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path

import platformdirs

from offramp_service.api.scope import Scope
from offramp_service.base.errors import BadSetting, Forbidden, Unauthenticated
from offramp_service.base.logs import log
from offramp_service.base.settings import ServeSettings, spell

_TOKEN = re.compile(r"[!-~]+")
_OPTION = re.compile(r"(runs|name)=", re.IGNORECASE)
_RUNS = re.compile(r"\bruns?\s*=", re.IGNORECASE)
_SETTLE_SECONDS = 0.2
_UNFIT = "a token can have only ASCII letters, digits and punctuation"


class Role(IntEnum):
    """Each includes those before it."""

    READ = 1
    NAMED = 2
    CODE = 3


@dataclass(frozen=True)
class Caller:
    role: Role
    digest: bytes
    scope: Scope = field(default_factory=Scope)
    name: str = ""

    @property
    def label(self) -> str:
        """For the log."""
        return self.name or f"token {self.identity[:8]}"

    @property
    def holder(self) -> str | None:
        """See `blobs.chunks`."""
        return self.identity if self.scope.is_limited else None

    @property
    def session(self) -> str:
        """Stands for the token in a browser. Unlike `identity`, it is stored nowhere else."""
        return hashlib.sha256(b"offramp session" + self.digest).hexdigest()

    @property
    def identity(self) -> str:
        """Stands for the token in the database."""
        return hashlib.sha256(b"offramp owner" + self.digest).hexdigest()[:32]

    def require(self, role: Role) -> None:
        if self.role < role:
            raise Forbidden(
                f"This call needs a token with the role `{role.name.lower()}`, and this token has "
                f"`{self.role.name.lower()}`."
            )


class Tokens:
    def __init__(self, token: str | None, file: Path | None) -> None:
        self._own = [Caller(Role.CODE, _digest(token))] if token else []
        self._file = file
        self._contents: bytes | str | None = None
        self._listed: list[Caller] = []

    @staticmethod
    def load(settings: ServeSettings) -> Tokens:
        token = settings.token.get_secret_value().strip() if settings.token else None
        if token is not None and not _TOKEN.fullmatch(token):
            raise BadSetting(f"OFFRAMP_TOKEN: {_UNFIT}.")
        if not (token or settings.tokens_file):
            token = _user_token()
        tokens = Tokens(token, settings.tokens_file)
        faults = tokens.refresh()
        if not (tokens._own or tokens._listed):
            raise BadSetting(f"{spell('tokens_file')}: {'; '.join(faults) or 'it lists no token'}.")
        return tokens

    def authenticate(self, authorization: str | None) -> Caller:
        scheme, _, token = (authorization or "").strip().partition(" ")
        if scheme.lower() != "bearer":
            raise Unauthenticated("The call has no token. Set OFFRAMP_TOKEN to the server's.")
        # Hashes have one length, and all are compared, so the time taken says nothing.
        digest = _digest(token.strip())
        known = [*self._own, *self._listed]
        matches = [each for each in known if hmac.compare_digest(each.digest, digest)]
        if not matches:
            raise Unauthenticated("The server does not know this token. Check OFFRAMP_TOKEN.")
        return matches[0]

    def of_session(self, session: str) -> Caller | None:
        known = (*self._own, *self._listed)
        return next((each for each in known if hmac.compare_digest(each.session, session)), None)

    def refresh(self) -> list[str]:
        """Take up a change of the file, and return its faults. Only what it now says holds."""
        if self._file is None or (contents := _read(self._file)) == self._contents:
            return []
        if self._contents is not None:
            time.sleep(_SETTLE_SECONDS)  # An editor may be between truncating and writing.
            if _read(self._file) != contents:
                return []
        self._contents = contents
        if isinstance(contents, str):
            self._listed, faults = [], [contents]
        else:
            self._listed, faults = parse(contents, {each.digest for each in self._own})
        for fault in faults:
            log.error("part of the tokens file is ignored", path=str(self._file), reason=fault)
        log.info("tokens changed", count=len(self._listed))
        with suppress(OSError):
            if self._file.stat().st_mode & 0o004:
                log.warning("every user can read the tokens file", path=str(self._file))
        return faults


def _read(file: Path) -> bytes | str:
    """Its contents, or else why it cannot be read."""
    try:
        return file.read_bytes()
    except OSError as error:
        return str(error)


def parse(contents: bytes, unlimited: Collection[bytes] = ()) -> tuple[list[Caller], list[str]]:
    """Read lines of `ROLE TOKEN`, each with any of `runs=PATTERN,...` and `name=NAME`.

    Returns the good lines, and the faults of the others. No fault repeats a word of the file: any
    may be a token.
    """
    callers: dict[bytes, Caller | None] = {}
    faults = []
    for number, line in _lines(contents):
        try:
            if (caller := _parse_line(line)) is None:
                continue
            if caller.scope.is_limited and caller.digest in unlimited:
                raise ValueError("it has `runs=` for OFFRAMP_TOKEN, which has every right")
            if callers.setdefault(caller.digest, caller) != caller:
                callers[caller.digest] = None  # Either might grant what the other withdraws.
                raise ValueError("an earlier line has its token, with another role, runs or name")
        except ValueError as error:
            faults.append(f"line {number}: {error}")
    return list(filter(None, callers.values())), faults


def _lines(contents: bytes) -> Iterator[tuple[int, str]]:
    """By number. One that begins with an option is the rest of the line before."""
    wide = contents.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = contents.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    text = re.sub(r"(?m)^[^\S\n]*#.*", "", re.sub(r"\r\n?", "\n", text))
    number = 1
    for line in re.split(r"\n(?!\s*(?!(?i:read|named|code)\s)[A-Za-z]{1,8} ?=)", text):
        yield number, line
        number += line.count("\n") + 1


def _parse_line(line: str) -> Caller | None:
    if not (words := re.sub(r"(?s)(^|\s)#.*", "", line).split()):
        return None
    role = Role.__members__.get(words[0].upper())
    if role is None or len(words) < 2 or (len(words) > 2 and _OPTION.match(words[1])):
        raise ValueError("it does not begin with `read`, `named` or `code`, a space and a token")
    token = words[1]
    if not _TOKEN.fullmatch(token):
        raise ValueError(_UNFIT)
    if token[0] in "'\"" and token[0] == token[-1]:
        raise ValueError("write the token without quotes")
    options: dict[str, str] = {}
    for word in re.sub(r" ?, ?", ",", " ".join(words[2:])).split():
        key, _, value = word.partition("=")
        if not _OPTION.match(word) or key.lower() in options:
            raise ValueError("only `runs=PATTERN,...` and `name=NAME` may follow, once each")
        options[key.lower()] = value
    if "runs" not in options and _RUNS.search(line.partition(token)[2]):
        raise ValueError(
            "its `runs=` is part of a comment or of the name, and the token would have every run. "
            "Put it right after the token"
        )
    scope = Scope.parse(options["runs"]) if "runs" in options else Scope()
    return Caller(role, _digest(token), scope, options.get("name", ""))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _user_token() -> str:
    """The token that this user's clients find by themselves. It is made on first use."""
    path = platformdirs.user_config_path("offramp") / "token"
    try:
        if not path.exists():
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
                print(secrets.token_urlsafe(32), file=draft, flush=True)
                with suppress(FileExistsError):  # Servers that start together agree on one.
                    path.hardlink_to(draft.name)
        path.chmod(0o600)
        token = path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        raise BadSetting(f"Cannot keep a token in {path}: {error}. Set OFFRAMP_TOKEN.") from None
    if not _TOKEN.fullmatch(token):
        raise BadSetting(f"{path} holds no usable token. Delete it, or set OFFRAMP_TOKEN.")
    log.info("using this user's token", path=str(path))
    return token
