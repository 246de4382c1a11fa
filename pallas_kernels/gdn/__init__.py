"""Gated delta nets, as in Qwen3-Next and Qwen3.5: the delta rule with one decay a head, and grouped heads."""
