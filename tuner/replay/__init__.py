"""Replay predicts a config's run from a record and a cost model.

It loads no model, and no torch.
"""
