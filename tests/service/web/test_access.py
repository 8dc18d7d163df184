"""Who may see and do what on the page."""

import re
import ssl
from pathlib import Path

import httpx
import pytest
import trustme

from offramp_service.api.tokens import Tokens
from offramp_service.base.errors import BadSetting
from offramp_service.base.settings import ServeSettings, load
from offramp_service.web.server import application
from tests.support import eventually, free_port
from tests.support.protocol import snapshot


@pytest.fixture
def paths(site, backend):
    """Every route of the pages, with the names of the run `blue`."""
    rules = application(ServeSettings(), backend, Tokens("token", None), 0).url_map.iter_rules()
    values = {"<name>": "blue", "<reference>": site.good.id, "<path:name>": "model.onnx"}
    return [
        (
            "POST" if "POST" in rule.methods else "GET",
            re.sub("<.*?>", lambda m: values[m[0]], rule.rule),
        )
        for rule in rules
        if rule.endpoint.startswith("pages.")
    ]


def test_every_page_needs_a_session(site, visit, paths):
    page = visit(site.url)
    assert page.submit("/sign-in", token="wrong-secret").status_code == 401
    assert len(paths) == 6
    for method, path in paths:
        assert page.request(method, path).headers["Location"].startswith("/sign-in")


def test_no_page_shows_or_changes_another_teams_run(site, visit, paths):
    page = visit(site.url, "red-secret")
    for method, path in paths:
        response = page.get(path) if method == "GET" else page.submit(path, action="pin")
        if path in ("/", "/workers"):
            assert (response.status_code, "blue" in response.text) == (200, False)
        else:
            assert response.status_code in (403, 404)
    assert not site.good.status().pinned


def test_a_reader_has_no_buttons_and_cannot_post(site, visit):
    page, path = visit(site.url, "reader-secret"), f"/jobs/{site.good.id}"
    assert 'name="action"' not in page.get(path).text
    assert page.submit(path, action="pin").status_code == 403


def test_another_site_can_neither_post_nor_redirect(site, visit):
    page = visit(site.url, site.server.token)
    assert page.post(f"/jobs/{site.good.id}", data={"action": "pin"}).status_code == 400
    assert not site.good.status().pinned
    assert site.server.token not in str(dict(page.cookies))
    for then in ("//a.example", "/\\a.example", "https://a.example"):
        response = page.submit(f"/sign-in?then={then}", token=site.server.token)
        assert response.headers["Location"] == "/"


def test_a_published_file_is_only_ever_a_download(site, visit):
    page, files = visit(site.url, "reader-secret"), f"/jobs/{site.good.id}/files"
    response = page.get(f"{files}/a.html")
    assert response.text == site.hostile
    assert response.headers["Content-Disposition"].startswith("attachment")
    assert response.headers["Content-Type"] == "application/octet-stream"
    assert page.get(f"{files}/..%2Fbest.json").status_code == 404


def test_a_session_outlasts_a_restart_but_not_its_token(start_server, visit, tmp_path):
    (tokens := tmp_path / "tokens").write_text("read reader-secret\n")
    address = f"127.0.0.1:{free_port()}"
    server = start_server("--workers", 0, "--tokens-file", tokens, "--web-listen", address)
    page = visit(f"http://{address}", "reader-secret")
    server.restart()
    assert "No worker is running" in page.get("/workers").text
    tokens.write_text("# None.\n")
    eventually(lambda: page.get("/workers").status_code == 303)


def test_the_page_has_the_apis_rule_on_tls(start_server, visit, tmp_path):
    with pytest.raises(BadSetting, match=r"--web-listen .* unencrypted"):
        load(ServeSettings, {"web_listen": "0.0.0.0:8051"})

    authority, flags = trustme.CA(), ["--workers", 0, "--web-listen", "127.0.0.1:0"]
    own = authority.issue_cert("127.0.0.1")
    files = {"cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, pem in (files | {"client-ca": authority.cert_pem}).items():
        pem.write_to_path(tmp_path / name)
        flags += [f"--tls-{name}", tmp_path / name]
    server = start_server(*flags)
    url, context = server.events("serving the web page")[0]["url"], ssl.create_default_context()
    authority.configure_trust(context)
    with pytest.raises(httpx.TransportError):
        visit(url, verify=context).get("/sign-in")
    authority.issue_cert("person").configure_cert(context)
    page = visit(url, server.token, verify=context, headers={"Referer": url})
    assert [cookie.secure for cookie in page.cookies.jar] == [True]


def test_signing_out_ends_every_copy_of_the_cookie_and_no_other_session(site, visit):
    page, other = (visit(site.url, "reader-secret") for _ in range(2))
    copy = visit(site.url, cookies=dict(page.cookies))
    assert copy.get("/").status_code == 200
    page.submit("/sign-out")
    assert [each.get("/").status_code for each in (page, copy, other)] == [303, 303, 200]


@pytest.mark.parametrize("size", [100, 40 * 2**20])
@pytest.mark.parametrize("end", [b"?", b"", b"\0\0"], ids=["changed", "cut", "longer"])
def test_a_damaged_file_is_not_delivered(site, visit, connect, run_name, size, end):
    job = connect(site.server).export(run_name, snapshot(bytes(size)))
    page, path = visit(site.url, "reader-secret"), f"/jobs/{job.id}/files/weights.safetensors"
    stored = Path(job.location, "weights.safetensors")
    assert page.get(path).content == stored.read_bytes()
    stored.write_bytes(stored.read_bytes()[:-1] + end)
    if size > 100:
        with pytest.raises(httpx.RemoteProtocolError):
            page.get(path)
    else:
        response = page.get(path)
        assert (response.status_code, "damaged" in response.text) == (500, True)


def test_another_site_cannot_sign_a_visitor_in(site, visit):
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Origin": "http://a.example"}, {}):
        form = {"token": "reader-secret"}
        assert visit(site.url, headers=headers).post("/sign-in", data=form).status_code == 400


def test_retry_is_offered_only_where_it_can_work_and_a_second_click_is_no_failure(
    site, visit, connect
):
    api, page = connect(site.server), visit(site.url, site.server.token)
    broken = api.wait(api.submit("clicks", {"snapshot.json": b"{"}).id)
    offers = ['value="retry"' in page.get(f"/jobs/{job.id}").text for job in (broken, site.failed)]
    assert offers == [False, True]

    api.SetAlias(job=(good := api.export("clicks")).id, alias="live")
    for job, fields in ((site.failed, {"action": "retry"}), (good, {"action": "unalias"})):
        answers = [page.submit(f"/jobs/{job.id}", alias="live", **fields) for _ in range(2)]
        assert [each.status_code for each in answers] == [303, 303]
    site.failed.wait()
