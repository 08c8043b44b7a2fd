"""Builds a fleet file from the exports of other systems."""
