"""Answer a question about a long prompt, reusing whatever a node holds of it.

Usage: python examples/answer.py HOST:PORT. Prints one line of JSON.
"""

import json
import sys
import time
import warnings
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, StoppingCriteria

from ctxmem.connectors.transformers import PrefixCache

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SHIPS = ("Albatross", "Beacon", "Cormorant", "Dolphin", "Ember", "Fulmar", "Gannet")
CARGOES = ("timber", "wool", "salt", "copper", "barley")
PORTS = ("Bergen", "Lisbon", "Riga", "Cork", "Genoa", "Tallinn")


def long_prompt() -> str:
    days = [
        f"On day {day}, the {SHIPS[day % len(SHIPS)]} arrived from {PORTS[day % len(PORTS)]} "
        f"with {day * 37 % 90 + 10} tons of {CARGOES[day % len(CARGOES)]}."
        for day in range(1, 91)
    ]
    return "\n".join(
        [
            "This is the log of a harbour.",
            *days,
            "On day 91, the harbour was closed because a storm broke the lighthouse lamp.",
            "Why was the harbour closed on day 91? Answer in one sentence.",
        ]
    )


class TokenClock(StoppingCriteria):
    """Notes when each token is ready, and never stops the generation."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def __call__(self, input_ids: torch.Tensor, scores: object, **kwargs: object) -> Any:
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool)


def main(address: str) -> None:
    # The replacement, cache=, is missing from the transformers releases for Python 3.10.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # In 16 bits, prefilling in two steps rounds differently enough to flip a close greedy choice.
    model: Any = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat: Any = tokenizer.apply_chat_template(
        [{"role": "user", "content": long_prompt()}],
        add_generation_prompt=True,
        return_tensors="pt",
    )
    prompt = chat["input_ids"]
    mask = chat["attention_mask"]
    # Keeps torch's one-off start-up work out of the timing.
    model.generate(prompt[:, :64], attention_mask=mask[:, :64], max_new_tokens=1)

    clock = TokenClock()
    with PrefixCache(model, address) as store:
        start = time.perf_counter()
        cache = store.restore(prompt)
        restore_seconds = time.perf_counter() - start
        restored = cache.get_seq_length()
        output = model.generate(
            prompt,
            attention_mask=mask,
            past_key_values=cache,
            do_sample=False,
            max_new_tokens=32,
            stopping_criteria=[clock],
        )
        store.save(prompt, cache)
        store.client.flush()

    tokens = output[0, prompt.shape[1] :].tolist()
    report = {
        "text": tokenizer.decode(tokens, skip_special_tokens=True),
        "tokens": tokens,
        "prompt_tokens": prompt.shape[1],
        "restored_tokens": restored,
        "restore_seconds": restore_seconds,
        "first_token_seconds": clock.times[0] - start,
    }
    print(json.dumps(report))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(sys.argv[1])
