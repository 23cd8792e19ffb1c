"""Anonymous files, through libc: Pythons built for an old glibc, as conda's are, lack the calls."""

import ctypes
import fcntl
import os

# These are from memfd_create(2) and fcntl(2), and are the same on every architecture.
_MFD_CLOEXEC, _MFD_ALLOW_SEALING, _MFD_HUGETLB, _MFD_HUGE_2MB = 1, 2, 4, 21 << 26
_F_ADD_SEALS, _F_SEAL_SEAL, _F_SEAL_SHRINK = 1033, 1, 2


def create(name: str, *, huge_pages: bool) -> int:
    flags = _MFD_CLOEXEC | _MFD_ALLOW_SEALING | (_MFD_HUGETLB | _MFD_HUGE_2MB if huge_pages else 0)
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), flags)
    if descriptor < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return descriptor


def forbid_shrinking(descriptor: int) -> None:
    """Also forbids further seals."""
    fcntl.fcntl(descriptor, _F_ADD_SEALS, _F_SEAL_SHRINK | _F_SEAL_SEAL)
