"""The real command, with shorter timeouts."""

import sys


def build_patched_command(patch_source, *arguments):
    """Return a command that runs the Python in `patch_source`, and then `steelyard ARGUMENTS`."""
    return [sys.executable, "-c", f"{patch_source}; from steelyard.cli import main; main()", *arguments]


AGENT_COMMAND = build_patched_command(
    "from steelyard.agent import main_loop, missing_domains; missing_domains.TIMEOUT_S = 0.5; "
    "main_loop.POLL_INTERVAL_S = main_loop.RECONNECT_INTERVAL_S = 0.1",
    "agent",
)
