"""Roles, policies, regions and proxies, against MinIO and mocks of our own on loopback."""

import base64
import json
import os
import secrets
import ssl
import threading
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import trustme
from minio import MinioAdmin
from minio.credentials import StaticProvider

from offramp_service.base.errors import BadSetting, Outage
from offramp_service.base.settings import Settings
from offramp_service.storage import MissingObject, open_storage, s3_access
from tests.client.integrations.launch import ROOT
from tests.support.http import serving, tunnel

STS = """<R xmlns="https://sts.amazonaws.com/doc/2011-06-15/"><AssumeRoleWithWebIdentityResult>
<Credentials><AccessKeyId>{AccessKeyId}</AccessKeyId><SessionToken>{Token}</SessionToken>
<SecretAccessKey>{SecretAccessKey}</SecretAccessKey><Expiration>{Expiration}</Expiration>
</Credentials></AssumeRoleWithWebIdentityResult></R>"""


@pytest.fixture
def setenv(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return lambda variables: [monkeypatch.setenv(*pair) for pair in variables.items()]


@pytest.fixture(params=["web identity", "container role", "instance profile"])
def role(request, minio, setenv, tmp_path):
    """Hands out MinIO's keys, for `role.minutes` each time."""
    role = SimpleNamespace(name=request.param, minutes=60, issued=0, is_up=True)

    class Issuer(BaseHTTPRequestHandler):
        def answer(self):
            end = datetime.now(UTC) + timedelta(minutes=role.minutes)
            keys = {"AccessKeyId": minio.access_key, "SecretAccessKey": minio.secret_key}
            keys |= {"Token": "", "Expiration": f"{end:%Y-%m-%dT%H:%M:%SZ}"}
            if self.path.endswith(("/token", "/security-credentials/")):
                body = "a-name"
            else:
                role.issued += role.is_up
                body = STS.format(**keys) if "=a-secret-jwt" in self.path else json.dumps(keys)
            self.send_response(200 if role.is_up else 403)
            self.end_headers()
            self.wfile.write(body.encode())

        do_GET = do_PUT = do_POST = answer

    with serving(Issuer) as url:
        (tmp_path / "jwt").write_text("a-secret-jwt")
        # No address is left at its default, whichever source the code should choose.
        setenv({"AWS_ENDPOINT_URL_STS": url, "AWS_EC2_METADATA_SERVICE_ENDPOINT": url})
        if role.name == "web identity":
            setenv({"AWS_WEB_IDENTITY_TOKEN_FILE": str(tmp_path / "jwt"), "AWS_ROLE_ARN": "arn"})
        elif role.name == "container role":
            setenv({"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{url}/keys"})
        setenv({k: v for k, v in minio.new_bucket().items() if k.startswith("OFFRAMP_")})
        yield role


def test_a_role_is_used_only_when_it_is_asked_for(role, tmp_path):
    with pytest.raises(BadSetting, match="must be role"):
        open_storage(Settings(data_dir=tmp_path))
    assert role.issued == 0

    storage = open_storage(Settings(data_dir=tmp_path, s3_credentials="role"))
    storage.create()
    storage.put("key", b"value")
    assert (storage.get("key"), role.issued) == (b"value", 1)


def test_credentials_are_renewed_early_and_outlast_a_failed_renewal(role, monkeypatch):
    monkeypatch.setattr(s3_access, "_RETRY_SECONDS", 0)
    provider, role.minutes = s3_access.credentials("role"), 4
    first = provider.retrieve()
    role.is_up = False
    assert provider.retrieve() is first

    role.is_up, role.minutes = True, 60
    assert provider.retrieve() is provider.retrieve() is not first
    assert role.issued == 2


def test_a_refusal_names_the_source_and_not_its_token(role):
    role.is_up = False
    with pytest.raises(Outage, match=f"The {role.name} gave no credentials.*403") as raised:
        s3_access.credentials("role").retrieve()
    assert "a-secret-jwt" not in str(raised.value)


def test_the_documented_policy_for_a_prefix_is_enough(minio, setenv, tmp_path):
    name, secret = f"team-{secrets.token_hex(4)}", secrets.token_hex(12)
    policy = (ROOT / "docs/reference/clouds.md").read_text().split("```json")[1].split("```")[0]
    admin = MinioAdmin(
        endpoint=minio.address,
        credentials=StaticProvider(minio.access_key, minio.secret_key),
        secure=False,
    )
    minio.client().make_bucket(bucket_name=name)
    admin.user_add(access_key=name, secret_key=secret)
    admin.policy_add(policy_name=name, policy=json.loads(policy.replace("BUCKET", name)))
    admin.policy_set(policy_name=name, user=name)
    setenv({"AWS_ACCESS_KEY_ID": name, "AWS_SECRET_ACCESS_KEY": secret})

    def opened(prefix):
        url = f"s3://{name}/{prefix}"
        storage = open_storage(Settings(storage_url=url, s3_endpoint=minio.endpoint))
        storage.create()
        return storage

    storage, large = opened("PREFIX"), tmp_path / "large"
    large.write_bytes(bytes(20 * 2**20))
    storage.put_file("a/large", large)
    assert [entry.size for entry in storage.entries("a/")] == [20 * 2**20]
    storage.delete("a/")
    with pytest.raises(MissingObject):
        storage.get("a/large")
    with pytest.raises(BadSetting, match="AccessDenied"):
        opened("another")


def test_https_goes_through_the_proxy_and_is_signed_for_the_default_region(setenv, tmp_path):
    signatures = []

    class S3(BaseHTTPRequestHandler):
        def do_PUT(self):
            signatures.append(self.headers["Authorization"])
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(200)
            self.send_header("ETag", '"1"')
            self.send_header("Content-Length", "0")
            self.end_headers()

    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.issue_cert("localhost").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with HTTPServer(("127.0.0.1", 0), S3) as server, tunnel(server.server_port) as (proxy, seen):
        server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        setenv({"AWS_ACCESS_KEY_ID": "made", "AWS_SECRET_ACCESS_KEY": "up"})
        setenv({"AWS_DEFAULT_REGION": "eu-north-1", "SSL_CERT_FILE": str(tmp_path / "ca.pem")})
        setenv({"HTTPS_PROXY": proxy.replace("//", "//ada:p%40ss@")})
        host = f"localhost:{server.server_port}"
        for exempt in ("elsewhere", "localhost"):
            setenv({"NO_PROXY": exempt})
            settings = Settings(storage_url="s3://bucket", s3_endpoint=f"https://{host}")
            open_storage(settings).put("key", b"value")
        server.shutdown()

    assert seen == [(host, f"Basic {base64.b64encode(b'ada:p@ss').decode()}")]
    assert ["/eu-north-1/s3/" in signature for signature in signatures] == [True, True]
