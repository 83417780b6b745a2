"""Layers on a chip whose memories have rows: their tilings, their cost, and their C."""
