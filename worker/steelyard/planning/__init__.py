"""What-if analysis with the real engine, on a snapshot of the fleet."""
