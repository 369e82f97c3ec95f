# A pair that suits one 80 GB card.
target: Qwen/Qwen3-14B
workload:
  max_tokens: 256
  concurrency: [1, 8, 64]
search:
  draft: [none, suffix, Qwen/Qwen3-0.6B]
  prefill_chunk: [512, 2048, 8192]
budget: 15m
