"""Inspect a fitted model: Shapley values and a per-column summary."""
