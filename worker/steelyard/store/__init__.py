"""Where state is kept: in Redis for workers, or in memory."""
