"""Renders results as tables and reports."""
