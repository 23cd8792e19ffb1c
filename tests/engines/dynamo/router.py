"""Asks Dynamo's KV router what it knows. Runs in the engine's environment.

For each line with a prompt's tokens, it prints a line with the worker's blocks by tier.
"""

import asyncio
import json
import os
import sys

from dynamo.llm import KvRouter, KvRouterConfig
from dynamo.runtime import DistributedRuntime


async def main(block_tokens, answers):
    runtime = DistributedRuntime(asyncio.get_running_loop(), "file", "tcp", event_plane="zmq")
    router = KvRouter(runtime.endpoint("dynamo.backend.generate"), block_tokens, KvRouterConfig())
    while line := await asyncio.to_thread(sys.stdin.readline):
        scores = await router.get_overlap_scores(json.loads(line))
        print(json.dumps(scores["workers"]), file=answers, flush=True)


if __name__ == "__main__":
    # Dynamo logs to stdout.
    with os.fdopen(os.dup(1), "w") as answers:
        os.dup2(2, 1)
        asyncio.run(main(int(sys.argv[1]), answers))
