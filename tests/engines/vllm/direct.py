"""The direct connector as the tests set it up, and a view of what it has stored."""

import contextlib

import pytest

import ctxmem
from ctxmem.cli.output import as_plain
from ctxmem.cli.remote import call
from ctxmem.types.portable_keys import PortableChain
from ctxmem.v1 import control_pb2 as pb

DOOMED = "doomed"
ROUNDING = 2e-3
ROOMY = ("--dram", "512MiB")  # a full node may decline a put


def connector(node, role="kv_both", **settings):
    """A `kv_transfer_config`. It leaves vLLM's load-failure policy at its default, `fail`."""
    return {
        "kv_connector": "CtxmemConnector",
        "kv_connector_module_path": "ctxmem.connectors.vllm",
        "kv_role": role,
        "kv_connector_extra_config": {"address": node.address, **settings},
    }


def forget(engine):
    """Empties vLLM's own cache and spoils every page, so that a hit can only come from the node."""
    engine.settle()
    engine.reset()
    engine.call("probes.spoil_pages")


class Checked:
    """An engine with the connector. Every answer is compared with that of an uncached engine."""

    def __init__(self, engine, uncached, node):
        self.engine, self.uncached, self.node = engine, uncached, node

    def generate(self, prompts, **options):
        replies = self.engine.generate(prompts, logprobs=0, **options)
        self.check(prompts, replies, **options)
        return replies

    def answer(self, prompt, **options):
        return self.generate([prompt], **options)[0]

    def submit(self, prompt, **options):
        return self.engine.submit(prompt, logprobs=0, **options)

    def finish(self, name, prompt, **options):
        replies = self.engine.finish(name)
        self.check([prompt], replies, **options)
        return replies[0]

    def hit(self, prompt, **options):
        """How many of the prompt's tokens the node supplies."""
        forget(self.engine)
        return self.answer(prompt, **options).cached

    def store(self, prompt):
        """Leaves that prompt's blocks, and no others, on the node. Returns their namespaces."""
        forget(self.engine)
        purge(self.node, tenant="default")
        self.answer(prompt, max_tokens=1)
        forget(self.engine)
        return [each.identity for each in holdings(self.node)]

    def check(self, prompts, replies, **options):
        """A token may survive slightly wrong KV; its probability does not."""
        right = self.uncached.generate(prompts, logprobs=0, **options)
        assert [reply.tokens for reply in replies] == [reply.tokens for reply in right]
        logprobs = [reply.logprob for reply in right]
        assert [reply.logprob for reply in replies] == pytest.approx(logprobs, abs=ROUNDING)

    def converse(self, openings, new_prompt, block_tokens, turns=3):
        """Concurrent conversations, each turn of which must find the whole of the one before."""
        prompts, computed = openings, None
        for _ in range(turns):
            forget(self.engine)
            replies = self.generate(prompts, max_tokens=40)
            if computed:
                assert [reply.cached for reply in replies] == computed
            so_far = [prompt + reply.tokens for prompt, reply in zip(prompts, replies, strict=True)]
            computed = [(len(each) - 1) // block_tokens * block_tokens for each in so_far]
            prompts = [each + new_prompt(11 + 7 * i) for i, each in enumerate(so_far)]


@contextlib.contextmanager
def checked(launcher, node, model=None, settings=None, uncached=None, **arguments):
    """Starts the engine, and unless it is given, an uncached one with the same arguments."""
    with contextlib.ExitStack() as engines:
        if uncached is None:
            plain = launcher.start(model, **arguments | {"enable_prefix_caching": False})
            uncached = engines.enter_context(plain)
        transfer = connector(node, **settings or {})
        engine = launcher.start(model, kv_transfer_config=transfer, **arguments)
        yield Checked(engines.enter_context(engine), uncached, node)


def moved(node, counter, action):
    """By how much the action moves one of the node's counters."""
    before = node.counters()[counter]
    action()
    return node.counters()[counter] - before


def holdings(node, **selector):
    """The node's blocks by namespace and session, in the order of group and shard."""
    request = pb.ListBlocksRequest(selectors=[pb.Selector(**selector)] if selector else [])
    groups = call(node.address, "ListBlocks", request, pb.ListBlocksResponse).groups
    return sorted(groups, key=lambda each: (each.identity.group, each.identity.shard))


def purge(node, **selector):
    request = pb.PurgeRequest(selector=pb.Selector(**selector), wait_seconds=60)
    return call(node.address, "Purge", request, pb.PurgeResponse).blocks


def doom(node, prompt, identity, block):
    """Stores the node's blocks again, so that a purge of the session DOOMED takes just this one."""
    _store_again(node, prompt, (identity, block), lambda data: data)


def lose(node, prompt, identity, block):
    doom(node, prompt, identity, block)
    assert purge(node, session=DOOMED) == 1


def falsify(node, prompt, identity, block):
    """Has the node hold zeros for that block."""
    _store_again(node, prompt, (identity, block), lambda data: bytes(len(data)))


def _store_again(node, prompt, chosen, change):
    with ctxmem.connect(node.address) as client:
        copies = []
        for identity in (each.identity for each in holdings(node)):
            cache = client.namespace(**as_plain(identity))
            is_portable = identity.layout.startswith("portable")
            keys = PortableChain(cache.block_tokens).extend if is_portable else cache.keys
            for block, key in enumerate(keys(prompt)):
                data = bytearray(cache.block_bytes)
                if cache.get([key], data).ok.all():
                    copies.append((cache, key, data, (identity, block) == chosen))
        assert sum(is_chosen for *_, is_chosen in copies) == 1
        purge(node, tenant="default")
        for cache, key, data, is_chosen in copies:
            data, session = (change(data), DOOMED) if is_chosen else (data, None)
            assert cache.put([key], data, chain=False, session=session).ok.all()
