"""A stand-in for an engine's HTTP API, with a prefix cache, and a recorder in front of one."""

import gzip
import http.client
import http.server
import json
import signal
import subprocess
import threading
import zlib

from tests.support import WAIT_SECONDS, start_cli


def tokens_of(body):
    """A word is a token."""
    if isinstance(body.get("prompt"), list):
        return body["prompt"]
    text = body.get("prompt") or " ".join(message["content"] for message in body["messages"])
    return [zlib.crc32(word.encode()) % 30_000 for word in text.split()]


def shared_length(ours, theirs):
    pairs = enumerate(zip(ours, theirs, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(ours), len(theirs)))


class Endpoint(http.server.ThreadingHTTPServer):
    """`fault(number)` may name a fault for each completion. "hold" waits for `go` in mid-stream."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen, self.bodies, self.prompts = [], [], []
        self.fault, self.tokenizes, self.max_model_len = lambda number: None, True, 10**6
        self.go, self.holding = threading.Event(), threading.Event()
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.go.set()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """Clients leave in mid-answer."""


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        self.server.seen.append((self.path, self.headers, b""))
        model = {"id": "m", "max_model_len": self.server.max_model_len, "owned_by": "stand-in"}
        self._send(200, {"version": "1.2"} if self.path == "/version" else {"data": [model]})

    def do_POST(self):
        server, raw = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        if self.path == "/tokenize":
            return self._send(
                200 if server.tokenizes else 404, {"tokens": tokens_of(json.loads(raw))}
            )
        server.seen.append((self.path, self.headers, raw))
        if not raw.startswith(b'{"'):
            return self._send(200, {"took": len(raw)})
        body = json.loads(raw)
        fault, prompt = server.fault(len(server.bodies)), tokens_of(body)
        server.bodies.append(body)
        if isinstance(fault, int):
            return self._send(fault, {"error": {"message": "no, thanks"}})
        shared = (shared_length(prompt, old) for old in server.prompts)
        details = {"cached_tokens": min(max(shared, default=0), len(prompt) - 1)}
        server.prompts.append(prompt)
        usage = {"prompt_tokens": len(prompt), "completion_tokens": body.get("max_tokens", 7)}
        usage["prompt_tokens_details"] = details
        end = {"text": "SECRET", "finish_reason": "tool_calls" if body.get("tools") else "stop"}
        if body.get("stream"):
            self._stream(fault, {"choices": [end]}, {"choices": [], "usage": usage})
        else:
            self._send(200, {"choices": [end], "usage": usage})

    def _stream(self, fault, *events):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        self._event(json.dumps({"choices": [{"text": "SECRET"}]}))
        if fault == "hold":
            self.server.holding.set()
            self.server.go.wait(WAIT_SECONDS)
        if fault == "cut":
            self.close_connection = True
            return
        for event in [{"error": {"message": "it broke"}}] if fault == "error" else events:
            self._event(json.dumps(event))
        self._event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def _event(self, data):
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def _send(self, status, value):
        body = json.dumps(value).encode()
        self.send_response(status)
        if self.headers["Accept-Encoding"] == "gzip":
            body = gzip.compress(body, mtime=0)
            self.send_header("Content-Encoding", "gzip")
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(body))
        self.send_header("X-Engine", "stand-in")
        self.end_headers()
        self.wfile.write(body)


def send(url, body, path="/v1/chat/completions", **headers):
    """The response, still to be read."""
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=WAIT_SECONDS)
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    connection.request("POST", path, data, {"Connection": "close", **named})
    return connection.getresponse()


class Recorder:
    def __init__(self, folder, engine, *flags, wrapper=()):
        self.folder = folder
        command = ["record", folder, "--engine", engine, "--listen", "127.0.0.1:0", "--json"]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        self.process = start_cli(*command, *flags, wrapper=wrapper, **pipes)
        self.url = self.process.stderr.readline().split()[-1]

    def stop(self):
        """Its counts."""
        self.process.send_signal(signal.SIGINT)
        report, self.log = self.process.communicate(timeout=WAIT_SECONDS)
        assert self.process.returncode == 0, self.log
        return json.loads(report)

    def sessions(self):
        return [json.loads(file.read_text()) for file in sorted(self.folder.iterdir())]
