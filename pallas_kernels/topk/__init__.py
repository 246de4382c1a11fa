"""Exact top-k of each row."""
