"""Finds the steps of a trace that a later `compute_at` discards, and reorders them."""
