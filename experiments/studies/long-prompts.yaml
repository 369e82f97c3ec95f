# Long prompts among short ones, on a made-up schedule: which prefill chunk keeps text flowing?
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
workload:
  trace: long-prompts.csv
search:
  draft: [none, ngram, HuggingFaceTB/SmolLM2-135M-Instruct]
slo: {ttft_p90: 30s, tpot_p90: 500ms}
budget: 30m
