"""Nodes with tenants and without TLS. A tenant's token is its name and `-token`."""

import hashlib

import ctxmem
from ctxmem.cluster.remote import Remote
from ctxmem.credentials import Credentials
from ctxmem.v1 import control_pb2 as pb
from tests.support import WAIT_SECONDS


def token(name):
    return f"{name}-token"


def table(header, more=""):
    digest = hashlib.sha256(token(header.rpartition(".")[2]).encode()).hexdigest()
    return f'[{header}]\ntoken_sha256 = "{digest}"\n{more}\n'


def tenants(**settings):
    named = "".join(table(f"tenants.{name}", more) for name, more in settings.items())
    return named + table("admin") + table("monitor") + table("peers")


def connect(node, name, transport="auto"):
    return ctxmem.connect(node.address, transport, token(name), timeout=WAIT_SECONDS)


def call(node, name, method, **fields):
    descriptor = pb.DESCRIPTOR.services_by_name["Control"].methods_by_name[method]
    request, reply = (getattr(pb, t.name) for t in (descriptor.input_type, descriptor.output_type))
    remote = Remote(node.address, Credentials(token(name)), WAIT_SECONDS)
    return remote.call(method, request(**fields), reply, WAIT_SECONDS)


def usage(node, name):
    return dict(call(node, "admin", "GetStatus").tenants[name].values)
