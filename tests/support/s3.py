"""A real S3 server on loopback, and a proxy in front of it that misbehaves on request."""

import contextlib
import http.client
import http.server
import json
import os
import secrets
import subprocess
import threading
from pathlib import Path

import obstore
from obstore.store import S3Store

from tests.support.ports import free_port
from tests.support.waiting import WAIT_SECONDS, eventually

WEED = Path(__file__).parents[2] / ".tools/seaweedfs/bin/weed"
BUCKET, KEY_ID, SECRET = "ctxmem-test", "test-key-id", "test-secret-0123456789"
HOST = "127.0.0.1"

_SERVICES = ("master", "volume", "filer", "s3")
_PROVIDERS = ("AWS_", "GOOGLE_", "AZURE_")


def isolate(monkeypatch):
    """Hides the developer's own cloud settings and proxies from this test and its nodes."""
    for name in list(os.environ):
        if name.upper().startswith(_PROVIDERS) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


class S3Server:
    def __init__(self, directory):
        assert WEED.exists(), "install it with: scripts/conda-tool seaweedfs seaweedfs"
        self._directory = directory
        flags = [f"{service}.port{kind}" for service in _SERVICES for kind in ("", ".grpc")]
        self._ports = {flag: free_port() for flag in flags}
        self.port = self._ports["s3.port"]
        self._store = S3Store(
            BUCKET,
            endpoint=f"http://{HOST}:{self.port}",
            access_key_id=KEY_ID,
            secret_access_key=SECRET,
            client_options={"allow_http": True},
        )

    def __enter__(self):
        credentials = [{"accessKey": KEY_ID, "secretKey": SECRET}]
        identity = {"name": "test", "credentials": credentials, "actions": ["Admin"]}
        (self._directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
        settings = self._ports | {
            "dir": ".",
            "ip": HOST,
            "ip.bind": HOST,
            "master.telemetry": "false",
            "master.raftHashicorp": "true",
            "master.electionTimeout": "300ms",
            "master.heartbeatInterval": "100ms",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 32,
            "volume.minFreeSpace": 0,
            "filer": "true",
            "filer.localSocket": "filer.sock",
            "s3": "true",
            "s3.config": "s3.json",
            "s3.localSocket": "s3.sock",
            "s3.port.iceberg": 0,
        }
        with contextlib.ExitStack() as stack, (self._directory / "log").open("w") as log:
            self.process = subprocess.Popen(
                [WEED, "-logdir=.", "server", *(f"-{k}={v}" for k, v in settings.items())],
                cwd=self._directory,
                env={"HOME": str(self._directory), "AWS_EC2_METADATA_DISABLED": "true"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            stack.callback(self.__exit__)
            eventually(lambda: self._ask("filer.port", "POST", f"/buckets/{BUCKET}/") == 201)
            eventually(lambda: self._ask("s3.port", "GET", "/status") == 200)
            # The server allocates volumes on demand, which stalls puts until 15 s after its leader
            # election. These puts absorb that wait.
            for name in ("first", "second"):
                obstore.put(self._store, name, bytes(1 << 16))
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def objects(self, url):
        """The contents of every object under the URL, by name."""
        found = {}
        for item in obstore.list(self._store, url.rpartition("/")[2]).collect():
            with contextlib.suppress(FileNotFoundError):  # deleted since it was listed
                found[item["path"]] = bytes(obstore.get(self._store, item["path"]).bytes())
        return found

    def sizes(self, url):
        listed = obstore.list(self._store, url.rpartition("/")[2]).collect()
        return {item["path"]: item["size"] for item in listed}

    def _ask(self, port, method, path):
        assert self.process.poll() is None, (self._directory / "log").read_text()
        connection = http.client.HTTPConnection(HOST, self._ports[port], timeout=WAIT_SECONDS)
        with contextlib.closing(connection), contextlib.suppress(ConnectionError):
            connection.request(method, path)
            return connection.getresponse().status
        return None


class Proxy(http.server.ThreadingHTTPServer):
    """`mode` is "up", "down" (hangs up), "busy" (503) or "slow" (silent while that mode lasts)."""

    request_queue_size = 128

    def __init__(self, server, host=HOST):
        super().__init__((host, 0), _Handler)
        self.target, self.mode = server.port, "up"
        self.url = f"s3://{BUCKET}/{secrets.token_hex(8)}"
        self.refuse = lambda method, path: None  # may return (status, error code)
        self.more_headers = []
        self.requests = []  # (method, path, Range header) of each
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{host}:{self.server_port}",
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            # obstore ignores the line above, and would ask this address if it had no credentials.
            "AWS_METADATA_ENDPOINT": f"http://{host}:{self.server_port}",
        }

    def server_bind(self):
        """Binds without HTTPServer's DNS lookup of its own name."""
        self.socket.bind(self.server_address)
        self.server_port = self.socket.getsockname()[1]

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.mode = "down"
        self.shutdown()
        self.server_close()


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):  # a node that gave up, or was killed
            super().handle()

    def relay(self):
        proxy, length = self.server, int(self.headers["Content-Length"] or 0)
        body = self.rfile.read(length)
        proxy.requests.append((self.command, self.path, self.headers["Range"]))
        mode = proxy.mode
        if mode == "slow":
            eventually(lambda: proxy.mode != "slow")
        if mode in ("slow", "down") or len(body) < length:
            self.close_connection = True
        elif refusal := proxy.refuse(self.command, self.path):
            self._answer(refusal[0], [], f"<Error><Code>{refusal[1]}</Code></Error>".encode())
        elif mode == "busy":
            self._answer(503, [], b"<Error><Code>SlowDown</Code></Error>")
        else:
            server = http.client.HTTPConnection(HOST, proxy.target, timeout=WAIT_SECONDS)
            with contextlib.closing(server):
                server.request(self.command, self.path, body, dict(self.headers))
                reply = server.getresponse()
                self._answer(reply.status, reply.getheaders() + proxy.more_headers, reply.read())

    do_GET = do_PUT = do_POST = do_DELETE = relay

    def _answer(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers:
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)
