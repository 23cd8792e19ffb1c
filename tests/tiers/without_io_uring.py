"""Runs a command as a container's usual filter would: io_uring's system calls fail with EPERM."""

import ctypes
import errno
import os
import struct
import sys

PR_SET_SECCOMP, PR_SET_NO_NEW_PRIVS, MODE_FILTER = 22, 38, 2
FIRST_CALL, LAST_CALL = 425, 427  # on every architecture
LOAD, IF_AT_LEAST, IF_ABOVE, RETURN = 0x20, 0x35, 0x25, 0x06
PROGRAM = [
    (LOAD, 0, 0, 0),
    (IF_AT_LEAST, 0, 2, FIRST_CALL),
    (IF_ABOVE, 1, 0, LAST_CALL),
    (RETURN, 0, 0, 0x50000 | errno.EPERM),
    (RETURN, 0, 0, 0x7FFF0000),
]

code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in PROGRAM))
program, libc = struct.pack("HP", len(PROGRAM), ctypes.addressof(code)), ctypes.CDLL(None)
assert libc.prctl(PR_SET_NO_NEW_PRIVS, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
assert libc.prctl(PR_SET_SECCOMP, ctypes.c_ulong(MODE_FILTER), program) == 0
os.execvp(sys.argv[1], sys.argv[1:])
