# For two AVX2 cores, where a pass over the target has about six rows to give away.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
draft: HuggingFaceTB/SmolLM2-135M-Instruct
k: {1: 5, 2: 2, 3: 1, 5: 0}
tree_depth: 5
prefill_chunk: 128
