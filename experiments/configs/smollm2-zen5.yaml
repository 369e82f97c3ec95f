# For two Zen 5 cores, where a pass over the target has about twelve rows to give away. The schedule
# and the tree won the built-in study while memory gave its usual 50 GB/s. The chunk is half of the
# default, so that the first tokens of a burst come sooner.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct
k: {1: 11, 2: 5, 3: 3, 4: 2, 5: 1, 9: 0}
tree_depth: 11
prefill_chunk: 256
