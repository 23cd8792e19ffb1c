"""Lets the benchmark run vLLM's Mooncake store connector without a GPU."""

import torch


class _Event:
    """On a CPU, the forward pass has ended before a save begins."""

    def record(self):
        pass

    def synchronize(self):
        pass


def skip_events(_):
    torch.cuda.Event = _Event
