"""The compute host's agent: polls the machine and reports it to the workers."""
