"""This is the one place that chooses between the built-in engine and an external one."""

from tuner.backends.builtin.backend import BuiltinBackend
from tuner.backends.external.backend import ExternalBackend
from tuner.backends.protocol import Backend
from tuner.config.engine import BUILTIN
from tuner.config.study import Study


def backend_for(study: Study) -> type[Backend]:
    return BuiltinBackend if study.engine.name == BUILTIN else ExternalBackend
