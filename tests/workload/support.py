"""Small traces, and the commands run in this process."""

import json
import random
from html.parser import HTMLParser

from click.testing import CliRunner

from ctxmem.cli import main
from ctxmem.workload.traces.files import read_trace, trace_files
from ctxmem.workload.traces.schedule import schedule


def request(t, ids, **fields):
    ids = list(ids)
    return {"t": t, "type": "n", "in": 64 * len(ids), "out": 10, "hash_ids": ids, **fields}


def session(name, *requests):
    return {"id": name, "block_size": 64, "hash_id_scope": "local", "requests": list(requests)}


def mooncake(timestamp, ids, output=10):
    ids = list(ids)
    length = 512 * len(ids)
    return {
        "timestamp": timestamp,
        "input_length": length,
        "output_length": output,
        "hash_ids": ids,
    }


def write_lines(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def agent_sessions(count, turns, seed=0):
    """Sessions that mostly append, and now and then go back to fork."""
    chance = random.Random(seed)
    for number in range(count):
        ids, fresh, now, requests = [], 0, 0, []
        for _ in range(turns):
            if chance.random() < 0.1:
                del ids[chance.randint(0, len(ids)) :]
            ids += range(fresh, fresh := fresh + chance.randint(1, 9))
            waits = chance.random() < 0.1
            requests.append(request(now, ids, stop="end_turn" if waits else "tool_use", api_time=1))
            now += chance.randint(100, 400) if waits else chance.randint(2, 20)
        yield session(f"s{number}", *requests)


def read(*paths, **options):
    return schedule(read_trace(trace_files(paths)), **options)


def chains(trace):
    return [trace.chain(leaf).tolist() for leaf in trace.leaf.tolist()]


class Page(HTMLParser):
    """A report's tags and texts, with its headline and its facts by name."""

    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.texts, self.facts = [], set(), [], {}
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attrs}

    def handle_data(self, data):
        if data.strip():
            if self.tags[-1] == "h1":
                self.headline = data
            elif self.tags[-1] == "dd":
                self.facts.setdefault(self.texts[-1], []).append(data)
            self.texts.append(data)


def invoke(*args):
    return CliRunner().invoke(main, list(map(str, args)), catch_exceptions=False)


def figures(*args):
    done = invoke(*args, "--json")
    assert done.exit_code == 0, done.output
    return json.loads(done.stdout)


def refusal(*args):
    done = invoke(*args)
    assert done.exit_code != 0 and not done.stdout, done.output
    return done.stderr
