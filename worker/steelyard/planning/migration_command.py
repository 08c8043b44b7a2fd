"""Builds and runs the operator's migration command."""

import asyncio
import re
import shlex
import shutil
import signal
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from subprocess import DEVNULL, STDOUT
from typing import Literal

import psutil

from steelyard.messages.errors import InvalidRequest
from steelyard.planning.move_planner import Move

PLACEHOLDERS = ("instance", "source", "destination")
_PLACEHOLDER_PATTERN = re.compile(rf"\{{({'|'.join(PLACEHOLDERS)})\}}")
_MAX_OUTPUT_BYTES = 500


class CommandTemplate:
    """A command line that is split before substitution, so that no name can add an argument."""

    def __init__(self, text: str, flag: str) -> None:
        try:
            self._arguments = shlex.split(text)
        except ValueError as error:
            raise InvalidRequest(f"{flag}: {error}") from None
        if missing := {"instance", "destination"} - set(_PLACEHOLDER_PATTERN.findall(text)):
            raise InvalidRequest(f"{flag}: the command must contain {{{min(missing)}}}")
        if shutil.which(self._arguments[0]) is None:
            raise InvalidRequest(f"{flag}: no executable is named {self._arguments[0]!r}")

    def build_arguments(self, move: Move) -> list[str]:
        """Raise InvalidRequest if the command could take a name for an option."""
        for name in PLACEHOLDERS:
            if (value := getattr(move, name)).startswith("-") or "\0" in value:
                raise InvalidRequest(f"the {name} {value!r} cannot be passed as an argument")
        return [
            _PLACEHOLDER_PATTERN.sub(lambda match: getattr(move, match[1]), item) for item in self._arguments
        ]


async def run_command(
    arguments: Sequence[str], timeout_s: float
) -> tuple[Literal["moved", "failed", "unknown"], str | None]:
    """Run the command without a shell. Return the outcome and, unless it succeeded, the cause.

    The outcome is unknown if the command was killed, since a hypervisor continues without its client.
    """
    # Not a pipe, which a daemon that the command starts, such as an ssh master, would keep open.
    with tempfile.TemporaryFile() as output_file:
        try:
            process = await asyncio.create_subprocess_exec(
                *arguments, stdin=DEVNULL, stdout=output_file, stderr=STDOUT
            )
        except OSError as error:
            return "failed", f"the command did not start: {error}"
        try:
            exit_code = await asyncio.wait_for(process.wait(), timeout_s)
        except TimeoutError:
            _kill_process_tree(process.pid)
            await process.wait()
            return "unknown", f"the command was killed after the --timeout of {timeout_s:g} s"
        if exit_code == 0:
            return "moved", None
        if exit_code < 0:
            return "unknown", f"the command was ended by a signal: {signal.strsignal(-exit_code)}"
        output_file.seek(max(output_file.tell() - _MAX_OUTPUT_BYTES, 0))
        output = " ".join(output_file.read(_MAX_OUTPUT_BYTES).decode(errors="replace").split())
    return "failed", f"the command exited with {exit_code}" + (f": {output}" if output else "")


def _kill_process_tree(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                process.kill()
