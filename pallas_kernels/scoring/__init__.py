"""Scoring queries against a paged cache of keys, and writing keys into it, for any format of key (`format`).

Start reading at `row_scorer`, or at `writer`.
"""
