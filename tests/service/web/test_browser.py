"""The page in Chromium."""

import pytest
import trustme
from playwright.sync_api import expect, sync_playwright

from tests.support import free_port, program
from tests.support.nginx import Nginx
from tests.support.protocol import shard

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    flags = ["--no-proxy-server", "--disable-background-networking"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program("chromium"), args=flags)


@pytest.fixture
def tab(browser, site):
    """Signed in, and at the run `blue`."""
    tab, requested, faults = browser.new_context().new_page(), [], []
    tab.on("request", lambda request: requested.append(request.url))
    tab.on("pageerror", lambda error: faults.append(error))
    tab.goto(f"{site.url}runs/blue")
    tab.get_by_label("Token").fill(site.server.token)
    tab.get_by_role("button", name="Sign in").click()
    expect(tab.locator("h1")).to_have_text("blue")
    yield tab
    tab.context.close()
    assert not faults
    assert all(url.startswith(site.url) and site.server.token not in url for url in requested)


def test_a_failed_job_leads_with_its_cause_and_users_text_stays_text(tab, site):
    expect(tab.locator("#curves h2")).to_have_text(site.hostile)
    tab.get_by_role("link", name=site.failed.id).click()

    expect(tab.locator("#outcome .cause p")).to_contain_text(site.hostile)
    expect(tab.locator("#outcome .cause pre")).to_contain_text("raise ValueError(HOSTILE)")
    expect(tab.locator(".log")).to_contain_text(site.hostile)
    assert tab.locator("main script, main img").count() == 0


def test_a_jobs_page_has_its_files_and_lines_that_load_them(
    tab, site, monkeypatch, tmp_path, capsys
):
    tab.get_by_role("link", name="best", exact=True).click()
    expect(tab.locator("#outcome small").first).to_have_text("best")
    for text in ("trainer: the files match", "float32", "[2, 4]", " ms"):
        expect(tab.locator("#details")).to_contain_text(text)
    with tab.expect_download() as download:
        tab.get_by_role("link", name="model.onnx").click()
    assert download.value.path().read_bytes() == site.good.read("model.onnx")

    monkeypatch.setenv("OFFRAMP_TOKEN", site.server.token)
    monkeypatch.chdir(tmp_path)
    exec(tab.locator(".loading[open] pre").inner_text(), {})
    assert "[array([[" in capsys.readouterr().out


def test_pin_alias_retry_and_cancel(tab, site, connect):
    def press(label):
        with tab.expect_navigation():
            tab.get_by_role("button", name=label, exact=True).click()

    tab.goto(f"{site.url}jobs/{site.good.id}")
    press("Pin")
    tab.get_by_label("Alias").fill("production")
    press("Set alias")
    assert (site.good.status().pinned, site.good.status().aliases) == (True, ("production",))
    press("Remove production")
    press("Unpin")
    tab.get_by_label("Alias").fill("best")
    press("Set alias")
    expect(tab.get_by_role("alert")).to_contain_text("Choose another alias")
    expect(tab.get_by_label("Alias")).to_have_value("best")

    tab.goto(f"{site.url}jobs/{site.failed.id}")
    press("Retry")
    assert site.failed.wait().attempts == 2
    half = connect(site.server).submit("half", shard(b"ab", 0, 2), shard={"world_size": 2})
    tab.get_by_role("link", name="Workers").click()
    tab.get_by_role("link", name=half.id).click()
    press("Cancel")
    expect(tab.locator("#outcome .cancelled")).to_be_visible()
    calls = [each["call"] for each in site.server.events("changed") if each["through"] == "web"]
    assert calls == ["PinJob", "SetAlias", "DeleteAlias", "PinJob", "RetryJob", "CancelJob"]


def test_a_run_updates_by_itself(tab, site, connect):
    api, options = connect(site.server), {"metrics": {"loss": 1}, "policy": {"monitor": "loss"}}
    api.export("live", step=1, **options)
    tab.goto(f"{site.url}runs/live")
    (latest := tab.locator("#jobs a").first).focus()
    focused = latest.inner_text()
    job = api.export("live", step=2, **options)

    expect(tab.get_by_role("link", name=job.id)).to_be_visible()
    expect(tab.locator("#curves circle:not(.marked)")).to_have_count(2)
    expect(tab.get_by_role("link", name=focused)).to_be_focused()


# The words of which a part lies on another line, and that would have fitted on one.
SPLIT_WORDS = """() => {
  const found = [], walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
  while (walker.nextNode()) {
    for (const word of walker.currentNode.data.matchAll(/(?<=^|\\s)\\w{2,24}(?=\\s|$)/g)) {
      const range = new Range();
      range.setStart(walker.currentNode, word.index);
      range.setEnd(walker.currentNode, word.index + word[0].length);
      if (new Set([...range.getClientRects()].map((box) => box.top)).size > 1) found.push(word[0]);
    }
  }
  return found;
}"""


@pytest.mark.parametrize("width", [360, 700])
def test_every_page_fits_a_narrow_screen_and_splits_no_word(tab, site, connect, width):
    api, run = connect(site.server), f"{'x' * 100}{width}"
    job = api.export(run, step=10**6, metrics={"m" * 60: 1}, policy={"monitor": "m" * 60})
    api.SetAlias(job=job.id, alias="y" * 100)
    tab.set_viewport_size({"width": width, "height": 700})
    jobs = (f"jobs/{each.id}" for each in (site.good, site.failed, job))
    for path in ("", "workers", "runs/blue", f"runs/{run}", *jobs):
        tab.goto(site.url + path)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width, path
        assert tab.evaluate(SPLIT_WORDS) == [], path


def test_a_step_is_found_and_jobs_are_sorted_and_paged(tab, site, connect):
    api, policy = connect(site.server), {"monitor": "accuracy", "mode": "MODE_MAX"}
    for step in range(60):
        metrics = {"accuracy": 0.99995 if step == 7 else step / 100}
        last = api.submit("long", step=20 * step, metrics=metrics, policy=policy)
    api.wait(last.id)
    steps = tab.locator("#jobs tr td:first-child")

    def search(text, order="Newest first"):
        tab.get_by_label("Step, name or id").fill(text)
        tab.get_by_label("Order").select_option(label=order)
        tab.get_by_role("button", name="Search").click()

    tab.get_by_role("link", name="Runs").click()
    expect(tab.locator("#runs td a").first).to_have_text("long")
    tab.get_by_label("Part of a name").fill("LON")
    tab.keyboard.press("Enter")
    expect(tab.locator("#runs tr")).to_have_count(2)
    tab.get_by_role("link", name="long").click()
    tab.get_by_role("link", name="Next").click()
    expect(steps.first).to_have_text("180")
    tab.get_by_role("link", name="Previous").click()
    expect(steps.first).to_have_text("1180")
    search("1,000")
    expect(steps).to_have_text(["1000"])
    search("step 1001")
    expect(tab.locator("#jobs")).to_contain_text("These are the nearest")
    search("", "By accuracy")
    expect(tab.locator("#jobs tr").nth(1)).to_contain_text("0.99995")
    tab.locator("#curves a").nth(30).click()
    expect(tab.locator("h1")).to_contain_text("step 600")


def test_losing_protection_is_told_first_and_an_alias_is_rolled_back(tab, site, connect):
    api, jobs = connect(site.server), []
    for step in range(3):
        jobs.append(api.export("kept", step=step, policy={"keep_last": 1}))
        tab.goto(f"{site.url}jobs/{jobs[-1].id}")
        tab.get_by_label("Alias").fill("live")
        with tab.expect_navigation():
            tab.get_by_role("button", name="Set alias").click()
    expect(tab.locator(".warning")).to_contain_text("step 0 loses its protection. It stays until")
    assert api.job("kept@live").id == jobs[1].id
    with tab.expect_navigation():
        tab.get_by_role("button", name="Set live").click()

    tab.goto(f"{site.url}runs/kept")
    expect(tab.locator("#summary")).to_contain_text("the newest stay")
    tab.get_by_role("button", name="Roll back live").click()
    tab.get_by_label("Reason").fill(site.hostile)
    tab.get_by_role("button", name="Roll back live").dblclick()
    expect(tab.locator(".history li").first).to_contain_text(site.hostile)
    assert api.job("kept@live").id == jobs[1].id


def test_an_open_page_follows_its_alias_and_tells_of_a_removal(tab, site, connect):
    api, policy = connect(site.server), {"keep_last": 2}
    first, second = (api.export("open", step=step, policy=policy) for step in range(2))
    tab.goto(f"{site.url}jobs/open@latest")
    other = tab.context.new_page()
    other.goto(f"{site.url}jobs/{first.id}")
    third = api.export("open", step=2, policy=policy)

    expect(other.locator("#outcome .removed")).to_be_visible()
    expect(other.locator("#actions button")).to_have_count(0)
    expect(tab.locator("h1")).to_contain_text("step 2")
    with tab.expect_navigation():
        tab.get_by_role("button", name="Pin").click()
    assert [api.job(each.id).pinned for each in (second, third)] == [False, True]


def test_two_tabs_sign_in_and_each_keeps_its_query(browser, site):
    context = browser.new_context()
    tabs = {query: context.new_page() for query in ("q=2&sort=", "failed=on")}
    for query, tab in tabs.items():
        tab.goto(f"{site.url}runs/blue?{query}")
    for query, tab in tabs.items():
        tab.get_by_label("Token").fill(site.server.token)
        tab.get_by_role("button", name="Sign in").click()
        expect(tab).to_have_url(f"{site.url}runs/blue?{query}")
    expect(tab.locator("#jobs tr").nth(1)).to_contain_text("forward_failed")
    context.close()


def test_behind_nginx_with_two_replicas_and_a_storage_that_fails(
    browser, start_server, cluster_env, minio, connect, tmp_path
):
    ports, env = [free_port(), free_port()], cluster_env | {"OFFRAMP_PUBLIC_ADDRESS": "grpcs://a:1"}
    servers = [
        start_server("--web-listen", f"127.0.0.1:{port}", env=env, token="shared-token")
        for port in ports
    ]
    api = connect(servers[0])
    jobs = [api.export("replicated", step=step) for step in range(2)]
    certificate, nginx = tmp_path / "certificate.pem", Nginx(tmp_path / "nginx")
    trustme.CA().issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(certificate)
    nginx.tls = f"ssl; ssl_certificate {certificate}; ssl_certificate_key {certificate}"
    nginx.upstreams = f"upstream pages {{ {''.join(f'server 127.0.0.1:{p};' for p in ports)} }}"
    nginx.rules = "proxy_pass http://pages;"
    url = f"https://{nginx.address}/jobs"

    def set_alias():
        tab.get_by_label("Alias").fill("live")
        tab.get_by_role("button", name="Set alias").click()
        expect(tab.get_by_role("button", name="Remove live")).to_be_visible(timeout=120_000)

    with nginx, browser.new_context(ignore_https_errors=True) as context:
        (tab := context.new_page()).goto(f"{url}/{jobs[0].id}")
        tab.get_by_label("Token").fill("shared-token")
        tab.get_by_role("button", name="Sign in").click()
        expect(tab.locator(".loading")).to_contain_text("Client('grpcs://a:1')")
        set_alias()
        servers[1].stop()
        minio.stop()
        try:
            tab.goto(f"{url}/{jobs[1].id}")
            expect(tab.locator("#outcome .warning")).to_contain_text("cannot be shown now")
            set_alias()
        finally:
            minio.start()
        expect(tab.locator("#outcome .warning")).to_have_count(0)
    assert api.job("replicated@live").id == jobs[1].id
