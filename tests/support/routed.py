"""The example router in front of stand-in engines, each with a ctxmem node beside it."""

import contextlib
import json
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

import ctxmem
from tests.support.conversations import joined, open_cache, put

ROUTER = Path(__file__).parents[2] / "examples/router.py"


class Engine(ThreadingHTTPServer):
    """Has no model. It stores a prompt's blocks, and says how many lay on its own node."""

    def __init__(self, pool, own):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                keys = pool.keys(request["prompt"])
                held = pool.lookup(keys)
                local = int(own.exists(keys[:held], peek=True).sum())
                put(pool, keys[held:], parent=keys[held - 1] if held else None)
                self.send_response(200)
                self.end_headers()
                self.wfile.write(json.dumps([local, held]).encode())

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), Handler)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()


def local_share(nodes, *flags, conversations=14, turns=4, seed=1):
    """Plays conversations through the router. Returns the share of hits on the engine's node."""
    rng = np.random.default_rng(seed)
    with contextlib.ExitStack() as stack:

        def cache_on(some):
            return open_cache(stack.enter_context(ctxmem.connect(joined(some))), block_bytes=1024)

        pairs = []
        for node in nodes:
            engine = stack.enter_context(Engine(cache_on(nodes), cache_on([node])))
            stack.callback(engine.shutdown)
            pairs.append(f"{node.address}=127.0.0.1:{engine.server_port}")
        command = [sys.executable, ROUTER, "--port", "0", *flags, *pairs]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        router = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        stack.callback(router.kill)
        url = f"http://{router.stdout.readline().split()[-1]}/v1/completions"
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        prompts, totals = [rng.integers(9999, size=400).tolist() for _ in range(conversations)], 0
        for prompt in prompts * turns:
            prompt += rng.integers(9999, size=40).tolist()
            body = json.dumps({"model": "cluster", "prompt": prompt}).encode()
            with opener.open(url, body) as answer:
                totals += np.array(json.load(answer))
        return totals[0] / totals[1]
