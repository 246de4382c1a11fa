"""Prefill: the delta rule in chunks of 64 tokens. `launch` is the way in."""
