"""A synthetic load of coding agents, which share no blocks.

Sessions arrive as a Poisson process, and end before their context is full. Between turns an agent
calls a tool, which takes a log-normal time, and some agents once wait a long time for a person.
"""

import itertools
import math
import random

from ctxmem.workload.traces.forest import NO_BLOCK, Forest
from ctxmem.workload.traces.trace import Hint, Recording, Turn, to_ms

SESSIONS = 200
BLOCK_TOKENS = 64
SESSIONS_PER_MINUTE = 2.5
CONTEXT_TOKENS = 65_536
INPUT_TOKENS, LONG_INPUT_TOKENS = (250, 600), (1500, 3500)
OUTPUT_TOKENS, LONG_OUTPUT_TOKENS = (40, 200), (400, 900)
LONG_SHARE = 0.1
IDLE_SHARE, IDLE_AFTER_TURNS, IDLE_SECONDS = 0.3, (18, 22), 900.0
DECODED_TOKENS_PER_SECOND = 50
MEDIAN_TOOL_SECONDS, TOOL_SIGMA = 5.0, 0.7


def generate(
    sessions: int = SESSIONS, seed: int = 0, block_tokens: int = BLOCK_TOKENS
) -> Recording:
    rng, forest = random.Random(seed), Forest()
    recording = Recording("generated", block_tokens, forest)
    arrival = 0.0
    for number in range(1, sessions + 1):
        turns = _turns(rng, forest, block_tokens, arrival)
        recording.add_session(f"agent-{number}", turns)
        arrival += rng.expovariate(SESSIONS_PER_MINUTE / 60)
    return recording


def _turns(rng: random.Random, forest: Forest, block_tokens: int, now: float) -> list[Turn]:
    def tokens(usual: tuple[int, int], long: tuple[int, int]) -> int:
        return rng.randint(*(long if rng.random() < LONG_SHARE else usual))

    idle_after = rng.randint(*IDLE_AFTER_TURNS) if rng.random() < IDLE_SHARE else None
    turns: list[Turn] = []
    leaf, context = NO_BLOCK, 0
    for number in itertools.count(1):
        prompt = context + tokens(INPUT_TOKENS, LONG_INPUT_TOKENS)
        answer = tokens(OUTPUT_TOKENS, LONG_OUTPUT_TOKENS)
        if (context := prompt + answer) > CONTEXT_TOKENS:
            break
        leaf = forest.grow(leaf, prompt // block_tokens - forest.depth(leaf))
        response = answer / DECODED_TOKENS_PER_SECOND
        if number == idle_after:
            hint, pause = Hint.PERSON, IDLE_SECONDS
        else:
            hint = Hint.TOOL_CALL
            pause = rng.lognormvariate(math.log(MEDIAN_TOOL_SECONDS), TOOL_SIGMA)
        turns.append(Turn(to_ms(now), leaf, prompt, answer, hint, to_ms(response)))
        now += response + pause
    turns[-1] = turns[-1]._replace(hint=Hint.PERSON)
    return turns
