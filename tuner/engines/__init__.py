"""Other engines: one module each, with what it can run, its export and its metric names."""

from tuner.engines import llama_cpp, sglang, trtllm, vllm
from tuner.engines.adapter import Adapter

ENGINES: dict[str, Adapter] = {
    adapter.name: adapter
    for adapter in (vllm.VLLM, vllm.APHRODITE, sglang.SGLANG, llama_cpp.LLAMA_CPP, trtllm.TRTLLM)
}
