"""Escapes untrusted text before it is shown in a terminal or on a page."""


def printable(text: str) -> str:
    """Control characters become escapes such as \\x1b, which a terminal does not act on."""
    return text if text.isprintable() else "".join(_escaped(character) for character in text)


def _escaped(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]
