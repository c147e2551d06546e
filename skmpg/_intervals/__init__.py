"""Calibrate prediction intervals on held-out rows, and evaluate them."""
