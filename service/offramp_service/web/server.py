"""The page's application and its port."""

from __future__ import annotations

import logging
import ssl
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import urlsplit

from cheroot import wsgi
from cheroot.ssl.builtin import BuiltinSSLAdapter
from flask import Flask, Response, g, render_template, request, url_for
from jinja2 import StrictUndefined
from rich import filesize
from werkzeug.exceptions import HTTPException

from offramp.remote.status import STAGES
from offramp.report import chart, curves, markup, sections
from offramp_service.api.handlers import Handlers
from offramp_service.api.tokens import Role, Tokens
from offramp_service.backend import Backend
from offramp_service.base import errors
from offramp_service.base.logs import log
from offramp_service.base.settings import HostPort, ServeSettings, spell
from offramp_service.web import sessions
from offramp_service.web.page_api import PageApi
from offramp_service.web.pages import pages

_THREADS = 24
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; connect-src 'self'; img-src 'self'; "
        "style-src 'self' 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'; "
        "base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_STATUSES = {
    errors.Invalid: 400,
    errors.Forbidden: 403,
    errors.NotFound: 404,
    errors.WrongState: 409,
    errors.Outage: 503,
}


def application(settings: ServeSettings, backend: Backend, tokens: Tokens, port: int) -> Flask:
    """`port` is the API's."""
    app, handlers = Flask(__package__ or ""), Handlers(settings, backend)
    app.config["MAX_CONTENT_LENGTH"] = 2**16
    app.jinja_env.undefined = StrictUndefined
    app.jinja_env.filters.update(html=markup.render, size=filesize.decimal)
    app.jinja_env.globals.update(
        sections=sections,
        curves=curves.curves,
        spell=chart.spell,
        stages=STAGES,
        link=lambda job: url_for("pages.job", reference=job.id),
    )
    sessions.protect(app, tokens, backend.database, has_tls=settings.tls_cert is not None)
    app.register_blueprint(pages)

    @app.before_request
    def open_desk() -> None:
        g.api = g.caller and PageApi(handlers, backend, g.caller)
        g.address = settings.public_address or _address_beside(request.host, settings, port)

    @app.context_processor
    def rights() -> dict[str, bool]:
        return {"may_change": bool(g.get("caller")) and g.caller.role >= Role.NAMED}

    @app.get("/report.css")
    def stylesheet() -> Response:
        return Response(sections.stylesheet(), mimetype="text/css")

    @app.errorhandler(errors.ServiceError)
    def refused(error: errors.ServiceError) -> tuple[str, int]:
        status = next((n for kind, n in _STATUSES.items() if isinstance(error, kind)), 500)
        return render_template("error.html", message=str(error)), status

    @app.errorhandler(HTTPException)
    def failed(error: HTTPException) -> tuple[str, int]:
        return render_template("error.html", message=error.description), error.code or 500

    @app.after_request
    def harden(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response

    return app


def _address_beside(page: str, settings: ServeSettings, port: int) -> str:
    """The API's, for whoever has reached the page at this host."""
    host = HostPort(urlsplit(f"//{page}").hostname or "localhost", port)
    return f"grpcs://{host}" if settings.tls_cert else str(host)


class _Server(wsgi.Server):
    def error_log(self, msg: str = "", level: int = logging.INFO, traceback: bool = False) -> None:
        if isinstance(error := sys.exception(), errors.ServiceError):
            log.error("download cut short", reason=str(error))
            return
        log.log(level if traceback else logging.DEBUG, msg, exc_info=traceback)


@contextmanager
def showing(settings: ServeSettings, backend: Backend, tokens: Tokens, port: int) -> Iterator[str]:
    """Yields the page's URL."""
    address = settings.web_listen
    assert address is not None
    app = application(settings, backend, tokens, port)
    server = _Server((address.host, address.port), app, _THREADS, shutdown_timeout=2)
    server.max_request_header_size = 2**16
    if settings.tls_cert:
        authority = settings.tls_client_ca
        adapter = BuiltinSSLAdapter(
            str(settings.tls_cert), str(settings.tls_key), str(authority) if authority else None
        )
        adapter.context.verify_mode = ssl.CERT_REQUIRED if authority else ssl.CERT_NONE
        server.ssl_adapter = adapter
    try:
        server.prepare()
    except OSError as error:
        raise errors.BadSetting(
            f"{spell('web_listen')}: cannot listen on {address}: {error}."
        ) from None
    threading.Thread(target=server.serve, name="web", daemon=True).start()
    try:
        scheme = "https" if settings.tls_cert else "http"
        yield f"{scheme}://{HostPort(address.host, int(server.bind_addr[1]))}/"
    finally:
        server.stop()
