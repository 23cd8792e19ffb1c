"""`reader.py PAGE` types a page's commands into real shells, and checks the output that it shows.

It runs each `sh` block that starts with "# Terminal N" or "# Terminal N, after Ctrl-C". A `text`
block that comes next is the start of what the commands print. There, `...` stands for any text,
and on a line of its own for any lines. Spacing, colours and VARYING are ignored.
"""

import os
import pty
import re
import select
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

WAIT_SECONDS = 300
PROMPT = re.compile(r"<status (\d+)>")
# What differs between runs: seconds, the nodes that a table lists, and the compressed size, which
# follows the last bits of what this CPU computes.
VARYING = re.compile(r"\b\d+\.\d+ s\b|^127\.0\.0\.1:74\d0\b|\b3\d\.\d+MiB|\b1\.4\dx")


@dataclass(frozen=True)
class Step:
    terminal: str
    interrupts: bool
    commands: str
    shown: str


def steps(page: str) -> Iterator[Step]:
    blocks = re.findall(r"^```(\w+)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    for (_, commands), (kind, after) in zip(blocks, [*blocks[1:], ("", "")], strict=True):
        if heading := re.match(r"# Terminal (\d)(, after Ctrl-C)?\n", commands):
            yield Step(heading[1], bool(heading[2]), commands, after if kind == "text" else "")


def plain_lines(text: str) -> list[str]:
    text = re.sub(r"\x1b\[[\d;?]*[a-zA-Z]|─", "", PROMPT.sub("", text))
    lines = (" ".join(line.split()) for line in text.splitlines())
    return [VARYING.sub("*", line) for line in lines if line]


def shows(shown: str, printed: str) -> bool:
    pattern = "".join(
        r"(?:.*\n)*?" if line == "..." else ".*".join(map(re.escape, line.split("..."))) + "\n"
        for line in plain_lines(shown)
    )
    return bool(re.match(pattern, "".join(f"{line}\n" for line in plain_lines(printed))))


class Terminal:
    def __init__(self) -> None:
        pid, self.keyboard = pty.fork()
        if not pid:
            shell = "stty -echo cols 100; PS1='<status $?>' exec bash --norc --noediting -i"
            os.execvp("sh", ["sh", "-c", shell])
        self.printed = ""

    @property
    def status(self) -> int | None:
        """The last commands' exit status, or None while they run."""
        prompt = PROMPT.search(self.printed)
        return int(prompt[1]) if prompt else None

    def type(self, keys: str) -> None:
        os.write(self.keyboard, keys.encode())


class Reader:
    def __init__(self) -> None:
        self._terminals: dict[str, Terminal] = defaultdict(Terminal)

    def follow(self, step: Step) -> None:
        terminal = self._terminals[step.terminal]
        if step.interrupts:
            assert terminal.status is None, f"nothing to interrupt in terminal {step.terminal}"
            terminal.type("\x03")
        self._wait(lambda: terminal.status is not None)
        assert step.interrupts or terminal.status == 0, "the commands before have failed"

        # As a file, the commands end in one prompt however many lines they have.
        print(f"\n{step.commands}", flush=True)
        script = Path(f".terminal{step.terminal}").absolute()
        script.write_text(step.commands)
        terminal.printed = ""
        terminal.type(f". {script}\n")

        def ended() -> bool:
            return terminal.status is not None and not re.search(r" &\s", step.commands)

        self._wait(lambda: ended() or bool(step.shown and shows(step.shown, terminal.printed)))
        assert not terminal.status, f"the exit status is {terminal.status}"
        assert shows(step.shown, terminal.printed), f"the page shows:\n{step.shown}"

    def _wait(self, done: Callable[[], bool]) -> None:
        """Reads every terminal meanwhile, since a program blocks once its terminal is full."""
        by_keyboard = {terminal.keyboard: terminal for terminal in self._terminals.values()}
        deadline = time.monotonic() + WAIT_SECONDS
        while not done():
            left = deadline - time.monotonic()
            assert left > 0, "the output that the page shows has not come"
            for keyboard in select.select(list(by_keyboard), [], [], left)[0]:
                text = os.read(keyboard, 1 << 16).decode(errors="replace")
                by_keyboard[keyboard].printed += text
                print(text, end="", flush=True)


if __name__ == "__main__":
    reader = Reader()
    for one in steps(Path(sys.argv[1]).read_text()):
        reader.follow(one)
