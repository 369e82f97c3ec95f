"""`tuner workload` shows what is read from a prompt file or a trace."""

import json
from pathlib import Path
from typing import Any

import numpy as np

from tuner.workload.prompts import sample_prompts
from tuner.workload.traces import is_trace, read_trace


def _spread(values: Any) -> dict[str, float]:
    low, median, tail, high = np.percentile(values, [0, 50, 95, 100]).tolist()
    return {"min": low, "median": median, "p95": round(tail, 1), "max": high}


def _characters(content: Any) -> int:
    if isinstance(content, str) or isinstance(content[0], int):
        return len(content)
    return sum(len(message["content"]) for message in content)


def describe_workload(path: Path) -> dict[str, Any]:
    if is_trace(path):
        trace = read_trace(path)
        blocks = [key for ids in trace.prefixes for key in ids]
        return {
            "kind": "trace",
            "requests": len(trace.seconds),
            "failed_requests_left_out": trace.failed,
            "seconds": round(float(trace.seconds[-1]), 3),
            "rate": round(trace.rate, 4),
            "input_tokens": _spread(trace.input_tokens),
            "output_tokens": _spread(trace.output_tokens),
            "repeated_prefix_share": round(1 - len(set(blocks)) / len(blocks), 4) if blocks else 0,
        }
    sample = sample_prompts(path, seed=0)
    first = sample.items[0].content
    return {
        "kind": "prompts",
        "requests": sample.requests,
        "empty_prompts_left_out": sample.empty_rows,
        "categories": dict(sorted(sample.categories.items())),
        "sampled": len(sample.items),
        "characters": _spread([_characters(item.content) for item in sample.items]),
        "own_parameters": sample.own_params,
        "not_modelled": sample.ignored,
        "example": str(first[-1]["content"] if isinstance(first[-1], dict) else first)[:200],
    }


def show_workload(path: Path, as_json: bool) -> None:
    described = describe_workload(path)
    if as_json:
        print(json.dumps(described, indent=2))
        return
    for key, value in described.items():
        text = ", ".join(f"{k} {v}" for k, v in value.items()) if isinstance(value, dict) else value
        printable = "".join(c if c.isprintable() else " " for c in str(text))
        print(f"{key.replace('_', ' '):<26} {printable or 'none'}")
