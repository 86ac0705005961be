"""The feature benchmarks cover the complete gRPC API."""

import importlib
import pkgutil

import radioscape.v1
import tools.benchmarks


def import_submodules(package, is_selected):
    names = [module.name for module in pkgutil.iter_modules(package.__path__) if is_selected(module.name)]
    return [importlib.import_module(f"{package.__name__}.{name}") for name in names]


def test_every_grpc_method_has_a_feature_benchmark():
    files = [module.DESCRIPTOR for module in import_submodules(radioscape.v1, lambda name: name.endswith("_pb2"))]
    services = [service for file in files for service in file.services_by_name.values()]
    modules = import_submodules(tools.benchmarks, lambda name: name.startswith("test_"))
    functions = [function for module in modules for name, function in vars(module).items() if name.startswith("test_")]
    marks = [mark for function in functions for mark in getattr(function, "pytestmark", []) if mark.name == "feature"]
    groups = [group.split("/") for mark in marks for group in mark.kwargs["rpcs"].split()]

    benchmarked_methods = {(service, method) for service, methods in groups for method in methods.split(",")}

    assert benchmarked_methods == {(service.name, method.name) for service in services for method in service.methods}
