# Random arrivals under a latency limit: what is the highest rate, and what does a token cost?
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
workload:
  max_tokens: 32
  rate: 0.3
slo: {ttft_p90: 3s, tpot_p90: 200ms}
objective: [latency, goodput]
price_per_hour: 0.1
budget: 15m
