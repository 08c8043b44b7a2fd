"""Compiles requests, and filters and ranks hosts for them."""
