"""The findings of `ctxmem doctor`'s checks. Each warning or failure names its remedy."""

from ctxmem.v1.control_pb2 import Finding


def ok(check: str, detail: str) -> Finding:
    return Finding(verdict=Finding.OK, check=check, detail=detail)


def warning(check: str, detail: str, remedy: str) -> Finding:
    return Finding(verdict=Finding.WARNING, check=check, detail=detail, remedy=remedy)


def failed(check: str, detail: str, remedy: str) -> Finding:
    return Finding(verdict=Finding.FAILED, check=check, detail=detail, remedy=remedy)
