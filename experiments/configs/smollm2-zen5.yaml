# For two Zen 5 cores, where a pass over the target has about twelve rows to give away. The schedule
# and the tree are the built-in study's, and the chunk is its best by replay at eight requests.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct
k: {1: 11, 2: 5, 3: 3, 4: 2, 5: 1, 9: 0}
tree_depth: 11
prefill_chunk: 128
