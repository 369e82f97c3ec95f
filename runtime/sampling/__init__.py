"""From logits to tokens: each request's adjustments, verification, and reports."""
