"""Moves as a vector bin packing problem: the model, greedy heuristics and an exact solver."""
