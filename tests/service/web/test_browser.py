"""The page in Chromium."""

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support import program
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
    tab, requested, faults = browser.new_page(), [], []
    tab.on("request", lambda request: requested.append(request.url))
    tab.on("pageerror", lambda error: faults.append(error))
    tab.goto(f"{site.url}runs/blue")
    tab.get_by_label("Token").fill(site.server.token)
    tab.get_by_role("button", name="Sign in").click()
    expect(tab.locator("h1")).to_have_text("blue")
    yield tab
    tab.close()
    assert not faults
    assert all(url.startswith(site.url) and site.server.token not in url for url in requested)


def test_a_failed_job_leads_with_its_cause_and_users_text_stays_text(tab, site):
    expect(tab.locator("#curves h2")).to_have_text(site.hostile)
    tab.get_by_role("link", name=site.failed.id).click()

    expect(tab.locator("#outcome .cause p")).to_contain_text(site.hostile)
    expect(tab.locator("#outcome .cause pre")).to_contain_text("raise ValueError(HOSTILE)")
    expect(tab.locator(".log")).to_contain_text(site.hostile)
    assert tab.locator("main script, main img").count() == 0


def test_a_jobs_page_has_its_files_and_lines_that_load_them(tab, site, monkeypatch, tmp_path):
    tab.get_by_role("link", name="best").click()
    for text in ("trainer: the files match", "float32", "[2, 4]", " ms"):
        expect(tab.locator("#details")).to_contain_text(text)
    with tab.expect_download() as download:
        tab.get_by_role("link", name="model.onnx").click()
    assert download.value.path().read_bytes() == site.good.read("model.onnx")

    for name, value in site.server.client_env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    lines, found = tab.locator("#loading").inner_text(), {}
    exec(lines.replace("...", "[[1.0] * 4] * 2"), found)
    assert found["outputs"][0].shape == (2, 2)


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
    job = api.export("live", step=2, **options)

    expect(tab.get_by_role("link", name=job.id)).to_be_visible()
    expect(tab.locator("#curves circle:not(.marked)")).to_have_count(2)


def test_every_page_fits_a_phone(tab, site):
    tab.set_viewport_size({"width": 360, "height": 700})
    for path in ("", "workers", "runs/blue", f"jobs/{site.good.id}", f"jobs/{site.failed.id}"):
        tab.goto(site.url + path)
        assert tab.evaluate("document.documentElement.scrollWidth") <= 360, path
