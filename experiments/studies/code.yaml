# Code completion: raw text with no chat template, where copying from the prompt does well.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
workload:
  prompts: code.jsonl
  chat: false
  max_tokens: 48
objective: latency
