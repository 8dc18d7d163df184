"""Signing in. A cookie stands for a token without holding it, until that or the session ends."""

from __future__ import annotations

import hashlib
import re
import secrets
from datetime import timedelta

import sqlalchemy as sa
from flask import Flask, g, redirect, render_template, request, session, url_for
from flask.typing import ResponseReturnValue
from flask_wtf import CSRFProtect

from offramp_service.api.tokens import Tokens
from offramp_service.base.errors import Unauthenticated
from offramp_service.base.logs import log
from offramp_service.db import schema
from offramp_service.db.database import Database

_LIFETIME = timedelta(days=30)
_OPEN = ("sign_in", "static", "stylesheet")
_OWN_PATH = re.compile(r"/(?!/)[\w./@=+%-]*(\?[!-~]*)?", re.ASCII)


def protect(app: Flask, tokens: Tokens, database: Database, *, has_tls: bool) -> None:
    """Every other page needs a session, and then finds its token as `g.caller`."""
    key = _signing_key(database)
    app.config.update(
        SECRET_KEY=key,
        # Browsers share cookies between a host's ports, and so between its servers.
        SESSION_COOKIE_NAME=f"offramp-{hashlib.sha256(key.encode()).hexdigest()[:8]}",
        SESSION_COOKIE_SAMESITE="Lax",
        SESSION_COOKIE_SECURE=has_tls,
        SESSION_REFRESH_EACH_REQUEST=False,
        PERMANENT_SESSION_LIFETIME=_LIFETIME,
        WTF_CSRF_TIME_LIMIT=None,
    )

    @app.before_request
    def require_session() -> ResponseReturnValue | None:
        caller = tokens.of_session(session.get("token", ""))
        g.caller = caller if caller and _is_open(database) else None
        if g.caller is None and request.endpoint not in _OPEN:
            then = request.full_path.rstrip("?") if request.method == "GET" else None
            return redirect(url_for("sign_in", then=then), 303)
        return None

    csrf = CSRFProtect(app)

    @app.route("/sign-in", methods=["GET", "POST"])
    @csrf.exempt  # type: ignore[untyped-decorator]
    def sign_in() -> ResponseReturnValue:
        then = request.args.get("then", "")
        onwards = redirect(then if _OWN_PATH.fullmatch(then) else "/", 303)
        if request.method != "POST":
            return onwards if g.caller and then else render_template("sign_in.html")
        if not _is_from_own_page():  # Another tab's sign-in has voided this form's own token.
            csrf.protect()
        try:
            caller = tokens.authenticate(f"Bearer {request.form.get('token', '')}")
        except Unauthenticated:
            log.warning("sign-in refused", peer=request.remote_addr)
            return render_template("sign_in.html", refused=True), 401
        if g.caller and g.caller.session == caller.session:
            return onwards
        _close(database)
        session.update(token=caller.session, id=secrets.token_hex(16))
        session.permanent = True
        with database.write() as tx:
            due = tx.now + _LIFETIME.total_seconds()
            tx.execute(schema.sessions.insert().values(id=session["id"], due=due))
        log.info("signed in", by=caller.label, peer=request.remote_addr)
        return onwards

    @app.post("/sign-out")
    def sign_out() -> ResponseReturnValue:
        _close(database)
        return redirect(url_for("sign_in"), 303)


def _is_from_own_page() -> bool:
    """By the browser's word. Over plain HTTP it sends only the origin."""
    if site := request.headers.get("Sec-Fetch-Site"):
        return site == "same-origin"
    return (request.origin or "").partition("://")[2] == request.host


def _is_open(database: Database) -> bool:
    with database.read() as tx:
        own = schema.sessions.select().where(schema.sessions.c.id == session.get("id", ""))
        return tx.execute(own).first() is not None


def _close(database: Database) -> None:
    """End this session, for every copy of its cookie, and forget those that have expired."""
    table = schema.sessions
    with database.write() as tx:
        tx.execute(table.delete().where((table.c.id == session.get("id")) | (table.c.due < tx.now)))
    session.clear()


def _signing_key(database: Database) -> str:
    """In the database, so that a session holds on every replica and after a restart."""
    table = schema.secrets
    with database.write() as tx:
        key = tx.execute(sa.select(table.c.value).where(table.c.name == "sessions")).scalar()
        if key is None:
            tx.execute(table.insert().values(name="sessions", value=(key := secrets.token_hex(32))))
    return str(key)
