# The study's verdict: A tie, so leave speculation off: at its best it gave a measured throughput speedup of 1.07x (95% interval 0.92 to 1.26).
# Measured on AMD EPYC, family 26 model 2, AVX512, 2 threads, with the builtin engine.
format_version: 1
target: toys/target
dtype: auto
memory: 16MiB
tensor_parallel: 1
draft: none
k: 4
prefill_chunk: 512
verify_chunk: 256
draft_kv_share: even
