"""Kimi Delta Attention: speculative verify, commit and decode."""
