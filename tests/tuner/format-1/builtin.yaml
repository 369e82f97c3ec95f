target: toys/target
memory: 16MiB
workload: {max_tokens: 12, record: 4, requests: 2}
search: {draft: [ngram, toys/draft], k: [2, 3], trials: 8, finalists: 1, rounds: 3}
