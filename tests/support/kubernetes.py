"""A real Kubernetes API server on loopback. It admits and stores objects, and runs no pod."""

import json
import secrets
import ssl
from contextlib import ExitStack, contextmanager, suppress

import httpx
import trustme

from tests.support.processes import Daemon, free_port, program


class _Process(Daemon):
    def __init__(self, folder, name, flags, is_ready):
        super().__init__(folder / name)
        self._command = [program(name), *(f"--{key}={value}" for key, value in flags.items())]
        self.is_ready = is_ready

    def spawn(self):
        return self.popen(self._command, cwd=self.folder)

    def __exit__(self, *_):
        self.kill()


@contextmanager
def api_server(folder):
    """Yields a client of it, and the path of a kubeconfig."""
    authority, token, port = trustme.CA(), secrets.token_hex(16), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    own, context = authority.issue_cert("127.0.0.1"), ssl.create_default_context()
    authority.configure_trust(context)
    files = {"ca": authority.cert_pem, "cert": own.cert_chain_pems[0], "key": own.private_key_pem}
    for name, pem in files.items():
        pem.write_to_path(folder / name)
    (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
    url = f"https://127.0.0.1:{port}"
    config = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": {"server": url, "certificate-authority": "ca"}}],
        "users": [{"name": "c", "user": {"token": token}}],
        "contexts": [{"name": "c", "context": {"cluster": "c", "user": "c"}}],
        "current-context": "c",
    }
    (folder / "kubeconfig").write_text(json.dumps(config))
    etcd = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": peer}
    flags = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": folder / "cert",
        "tls-private-key-file": folder / "key",
        "token-auth-file": folder / "tokens",
        "service-account-issuer": url,
        "service-account-key-file": folder / "key",
        "service-account-signing-key-file": folder / "key",
        "service-cluster-ip-range": "10.0.0.0/24",
    }
    headers = {"Authorization": f"Bearer {token}"}
    with ExitStack() as stack:
        client = httpx.Client(base_url=url, headers=headers, verify=context, trust_env=False)
        stack.enter_context(client)

        def is_ready():
            with suppress(httpx.TransportError):
                return client.get("/readyz").is_success

        stack.enter_context(_Process(folder, "etcd", etcd, lambda: True))
        stack.enter_context(_Process(folder, "kube-apiserver", flags, is_ready))
        yield client, folder / "kubeconfig"
