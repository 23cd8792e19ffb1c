"""Runs in an engine's process, before anything there has imported ctxmem."""

import sys


def prefer(_engine, folder):
    """Returns the file that ctxmem now comes from."""
    sys.path.insert(0, folder)
    import ctxmem

    return ctxmem.__file__
