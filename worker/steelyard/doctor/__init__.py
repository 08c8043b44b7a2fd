"""Checks a live fleet's servers and data, and says how to fix what it finds."""
