target: toys/target
engine: {name: vllm, flags: {step-seconds: 0.03}}
workload: {max_tokens: 24, record: 4, requests: 2}
search: {draft: toys/draft, k: [2, 3], prefill_chunk: 256, finalists: 1, rounds: 4}
