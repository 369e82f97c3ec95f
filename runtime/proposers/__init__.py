"""Where draft tokens come from. Only `draft_model` and `tree` import torch."""
