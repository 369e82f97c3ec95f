"""This package turns logits into tokens: it adjusts them, verifies drafts and reports logprobs."""
