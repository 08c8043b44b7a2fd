"""What a simulation replays: read from a file, taken from the history, or generated."""
