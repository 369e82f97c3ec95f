# The study's verdict: Speculate, with draft, k = 3: a measured throughput speedup of 2.36x (95% interval 1.88 to 2.97).
# Measured on AMD EPYC, family 26 model 2, 2 cores, with the vllm engine, version 0.32.0.
format_version: 1
target: toys/target
dtype: auto
tensor_parallel: 1
max_batch: 256
draft: toys/draft
k: 3
prefill_chunk: 256
verify_chunk: 256
draft_kv_share: even
