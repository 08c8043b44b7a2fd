"""The Python clients: live, embedded and blocking."""
