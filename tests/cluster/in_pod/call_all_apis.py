"""Call each gRPC service of the API through one address."""

import importlib
import pkgutil

import grpc

import radioscape.v1
from radioscape.client import Client

with Client() as client:
    invoker = client._invoker
    for module in pkgutil.iter_modules(radioscape.v1.__path__):
        if not module.name.endswith("_pb2"):
            continue
        for api in importlib.import_module(f"radioscape.v1.{module.name}").DESCRIPTOR.services_by_name.values():
            call = invoker.channel.stream_stream(f"/{api.full_name}/{api.methods[0].name}")
            responses = call(iter([b""]), metadata=invoker.metadata, timeout=10)
            try:
                list(responses)
            except grpc.RpcError as error:
                if error.code().name not in ("INVALID_ARGUMENT", "NOT_FOUND", "FAILED_PRECONDITION"):
                    raise
            print(api.name, "responded")
