"""Edits and comparisons of configs and fleet files."""
