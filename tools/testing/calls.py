"""Invocation of any gRPC method with arbitrary payloads."""

import importlib
import pkgutil

import grpc

import radioscape.v1

TOKENS = {role: f"{role}-0123456789abcdef" for role in ("read", "write", "admin")}
METHODS = {
    f"{service.name}/{method.name}": method
    for module in pkgutil.iter_modules(radioscape.v1.__path__)
    if module.name.endswith("_pb2")
    for service in importlib.import_module(f"radioscape.v1.{module.name}").DESCRIPTOR.services_by_name.values()
    for method in service.methods
}


def build_auth_metadata(token):
    return (("authorization", f"Bearer {token}"),)


def call_method(channel, name, messages=(b"",), metadata=build_auth_metadata(TOKENS["admin"])):  # noqa: B008
    """Send `messages` (protos or bytes) to the method `name`, and return the status code.

    Every method is invoked as a bidirectional stream, since all call types share one wire format. `name` needs the
    prefix `Service/` only if several services define the method.
    """
    (path,) = [path for path in METHODS if name in (path, path.partition("/")[2])]
    payloads = [message if isinstance(message, bytes) else message.SerializeToString() for message in messages]
    responses = channel.stream_stream(f"/radioscape.v1.{path}")(iter(payloads), metadata=metadata, timeout=60)
    try:
        for _ in responses:
            if path.endswith("/Watch"):  # an unbounded stream
                responses.cancel()
                break
    except grpc.RpcError as error:
        return error.code()
    return grpc.StatusCode.OK
