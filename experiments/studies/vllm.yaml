# One user at a time on vLLM, which must be on PATH.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
engine:
  name: vllm
  flags: {max-model-len: 2048, enforce-eager: true}  # on a GPU, leave enforce-eager out
workload:
  concurrency: 1
search:
  draft: [none, ngram, HuggingFaceTB/SmolLM2-135M-Instruct]
