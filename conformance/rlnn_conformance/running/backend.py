"""Finding a backend, and listing its checks."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import rlnn_core
from rlnn_conformance.blocks import BLOCKS, NETWORKS
from rlnn_conformance.properties import (
    ENGINE_PROPERTIES,
    MEMORY_PROPERTIES,
    NETWORK_PROPERTIES,
    PROPERTIES,
    RUNTIME_PROPERTIES,
)
from rlnn_conformance.properties.namespace import has_every_name
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.spec import Spec
from rlnn_conformance.specs import SPECS
from rlnn_core import BackendError, BaseEngine, Engine, RlnnError, load_backend
from rlnn_core.arguments.binding import bind
from rlnn_core.engine.registry import backend_names, complete
from rlnn_core.errors import suggestion
from rlnn_core.runtime.default import with_default_runtime

BackendLike: TypeAlias = str | ModuleType | Engine


class Backend(NamedTuple):
    engine: BaseEngine
    module: ModuleType | None
    """Whose exports are tested, where it has them."""
    address: str | None
    """What finds it again in another process."""


def find(backend: BackendLike) -> Backend:
    """From a name, a module or its name, `module:attribute`, or an engine."""
    found = _found(backend)
    return found._replace(engine=with_default_runtime(found.engine))


def _found(backend: BackendLike) -> Backend:
    if isinstance(backend, ModuleType):
        return _of_module(backend, "ENGINE", backend.__name__)
    if not isinstance(backend, str):
        engine = complete(backend)
        return Backend(engine, _home_of(engine), None)
    if backend in backend_names():
        engine = load_backend(backend)
        return Backend(engine, _home_of(engine), backend)
    name, _, attribute = backend.partition(":")
    try:
        module = import_module(name)
    except RlnnError:
        raise
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == name:
            hint = suggestion(backend, backend_names())
            raise BackendError(f"{backend!r} is neither a backend nor a module; {hint}") from error
        raise BackendError(f"backend {backend!r} failed to load: {error!r}") from error
    return _of_module(module, attribute or "ENGINE", backend)


def _of_module(module: ModuleType, attribute: str, address: str) -> Backend:
    if not hasattr(module, attribute):
        raise BackendError(
            f"module {module.__name__} has no {attribute}; name its engine as module:attribute"
        )
    return Backend(complete(getattr(module, attribute)), module, address)


def _home_of(engine: BaseEngine) -> ModuleType | None:
    package = sys.modules.get(type(engine).__module__.partition(".")[0])
    return package if getattr(package, "ENGINE", None) is engine else None


def subject_of(backend: Backend, spec: Spec, *, generate_code: bool = False) -> Subject:
    return Subject(spec, backend.engine, _exported(backend, spec.name), generate_code)


def _exported(backend: Backend, name: str) -> Any:
    """What the backend's module exports under `name`, or else the core's."""
    target: Any = getattr(backend.module, name, None)
    engines = (getattr(target, "engine", backend.engine), backend.engine)
    bound_elsewhere = len({id(getattr(engine, "bare", engine)) for engine in engines}) > 1
    unbound = {**BLOCKS, **NETWORKS}.get(name)
    only_a_protocol = target is getattr(rlnn_core, name, None)
    if unbound is not None and (target is None or bound_elsewhere or only_a_protocol):
        return bind(unbound, backend.engine)
    return target or getattr(rlnn_core, name)


def _without_formula(name: str, engine: BaseEngine, target: Any = None) -> Subject:
    return Subject(Spec(name, name, lambda draw: {}, lambda: ()), engine, target)


def network_checks(engine: BaseEngine, protocol: str, make: Any) -> list[Check]:
    subject = _without_formula(protocol, engine, make)
    return [Check(prop, subject) for prop in NETWORK_PROPERTIES if prop.applies(subject.spec)]


def checks_of(backend: Backend, *, generate_code: bool = False) -> list[Check]:
    """The one list behind the command, the function and pytest."""
    engine = backend.engine
    subjects = [subject_of(backend, spec, generate_code=generate_code) for spec in SPECS.values()]
    return [
        Check(has_every_name, _without_formula("namespace", engine)),
        *(Check(prop, _without_formula("engine", engine)) for prop in ENGINE_PROPERTIES),
        *(Check(prop, _without_formula("runtime", engine)) for prop in RUNTIME_PROPERTIES),
        *(Check(prop, _without_formula("memory", engine)) for prop in MEMORY_PROPERTIES),
        *(x for name in NETWORKS for x in network_checks(engine, name, _exported(backend, name))),
        *(Check(prop, each) for each in subjects for prop in PROPERTIES if prop.applies(each.spec)),
    ]
