"""Each other engine has a module here, with what it can run, its file, its API and its metrics."""

from tuner.engines.adapter import Adapter, Launchable
from tuner.engines.llama_cpp import LlamaCpp
from tuner.engines.sglang import Sglang
from tuner.engines.trtllm import TensorRt
from tuner.engines.vllm import Aphrodite, Vllm

LAUNCHABLE: dict[str, Launchable] = {
    adapter.name: adapter for adapter in (Vllm(), Aphrodite(), Sglang(), LlamaCpp())
}
ENGINES: dict[str, Adapter] = {**LAUNCHABLE, TensorRt.name: TensorRt()}
