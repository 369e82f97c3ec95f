"""Where draft tokens come from. Only `draft_model` imports torch."""
