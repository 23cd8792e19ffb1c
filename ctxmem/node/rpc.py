"""The gRPC server: Control, health and reflection."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import grpc
from google.protobuf.descriptor import MethodDescriptor
from google.protobuf.message import DecodeError
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ctxmem.addresses import format_address
from ctxmem.cluster.remote import MEANT_FOR, SKIP
from ctxmem.errors import DeniedError, UsageError
from ctxmem.node import ports
from ctxmem.node.access import Access
from ctxmem.node.certificates import Certificates
from ctxmem.node.dispatch import MAX_GATHERINGS, BusyError, Dispatcher
from ctxmem.v1 import control_pb2 as pb

SERVICE = pb.DESCRIPTOR.services_by_name["Control"]
THREADS = MAX_GATHERINGS + 16
MAX_CALLS = 1024
MAX_REQUEST_BYTES = 4 << 20
GRACE_SECONDS = 1


class RpcServer:
    def __init__(self, certificates: Callable[[], Certificates | None]) -> None:
        self._certificates = certificates
        self._threads = ThreadPoolExecutor(THREADS, thread_name_prefix="control")
        self._health = health.HealthServicer()
        options = [
            ("grpc.so_reuseport", 0),  # or two nodes would share a port without a word
            ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        ]
        self._server = grpc.server(
            self._threads, options=options, maximum_concurrent_rpcs=MAX_CALLS
        )

    def bind(self, host: str, port: int) -> int:
        """Return the port in use, or raise OSError."""
        # gRPC gives no cause for a failed bind, and prints a long one on stderr.
        ports.listen(host, port).close()
        address, first = format_address(host, port), self._certificates()
        try:
            if first is None:
                return self._server.add_insecure_port(address)
            credentials = grpc.dynamic_ssl_server_credentials(
                first.grpc, lambda: (self._certificates() or first).grpc, first.mutual
            )
            return self._server.add_secure_port(address, credentials)
        except RuntimeError as error:
            raise OSError("gRPC could not bind it") from error

    def start(self, dispatcher: Dispatcher, access: Access) -> None:
        handlers = {m.name: _handler(m, dispatcher, access) for m in SERVICE.methods}
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)]
        )
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        self.set_healthy(True)
        reflection.enable_server_reflection(
            [SERVICE.full_name, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )
        self._server.start()

    def set_healthy(self, healthy: bool) -> None:
        answers = health_pb2.HealthCheckResponse
        for service in (health.OVERALL_HEALTH, SERVICE.full_name):
            self._health.set(service, answers.SERVING if healthy else answers.NOT_SERVING)

    def stop(self) -> None:
        self._health.enter_graceful_shutdown()
        self._server.stop(GRACE_SECONDS).wait()
        self._threads.shutdown()


def _handler(
    method: MethodDescriptor, dispatcher: Dispatcher, access: Access
) -> grpc.RpcMethodHandler[bytes, bytes]:
    request_type = GetMessageClass(method.input_type)

    # Decodes by itself, since gRPC would answer a garbled request with INTERNAL.
    def handle(data: bytes, context: grpc.ServicerContext) -> bytes:
        metadata = {name: str(value) for name, value in context.invocation_metadata()}
        authorization = metadata.get("authorization", "")
        if (caller := access.identify(authorization)) is None:
            context.abort(grpc.StatusCode.UNAUTHENTICATED, "the node needs a token that it knows")
        if unquote(metadata.get(MEANT_FOR, "")) not in ("", dispatcher.address):
            context.abort(grpc.StatusCode.UNAVAILABLE, "another node has this port now")
        token = authorization.partition(" ")[2].strip()
        skip = unquote(metadata.get(SKIP, "")).split(",")
        try:
            request = request_type.FromString(data)
            caller = caller._replace(peer=context.peer())
            return dispatcher.answer(method.name, request, caller, token, skip).SerializeToString()
        except DeniedError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except (DecodeError, UsageError) as error:
            context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except BusyError as error:
            context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))

    return grpc.unary_unary_rpc_method_handler(handle)
