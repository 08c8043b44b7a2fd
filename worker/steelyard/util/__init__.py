"""Utilities that are independent of scheduling."""
