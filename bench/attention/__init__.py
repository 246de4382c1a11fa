"""Attention over a selection."""
