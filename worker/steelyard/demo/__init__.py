"""A demo on synthetic hosts."""
