# One config for a quiet and a busy hour, at a chat temperature. Expect a k schedule or `auto`.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
workload:
  temperature: 0.7
  max_tokens: 48
  concurrency: [1, 4]
budget: 10m
