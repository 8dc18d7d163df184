"""The web page without a browser."""

import re

import httpx


class Page(httpx.Client):
    def __init__(self, url, **options):
        super().__init__(base_url=url, trust_env=False, **options)

    def submit(self, path, **fields):
        """Post a form as the page's own would."""
        token = re.search(r'name="csrf_token" value="([^"]+)"', self.get("/sign-in").text)[1]
        return self.post(path, data={"csrf_token": token, **fields})

    def sign_in(self, token):
        assert self.submit("/sign-in", token=token).status_code == 303
        return self
