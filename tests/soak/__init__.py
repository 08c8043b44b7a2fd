"""Callers, agents and an operator work on private servers while faults are injected."""
