"""The options, snapshot and progress bar that the planning commands share."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Option
lazy from rich.console import Console
lazy from rich.progress import Progress

from steelyard.cli.option_groups import expand_dataclass_options
from steelyard.cli.options import run_with_client
from steelyard.cli.output import format_amounts
from steelyard.cli.request_options import CrossCellOption, RequestFlags
from steelyard.formats.fleet_file import read_fleet
from steelyard.messages.config import Flavor
from steelyard.messages.errors import InvalidRequest
from steelyard.messages.placing import GroupPolicy
from steelyard.planning.move_planner import MoveOptions, ProgressCallback, ignore_progress
from steelyard.planning.snapshot import Snapshot, fetch_snapshot
from steelyard.util.gc import pause_gc

AllowColdOption = Annotated[bool, Option("--allow-cold", help="Also plan moves that need a restart.")]
AddHostsOption = Annotated[
    int | None, Option(metavar="N", min=1, max=10_000, help="Show the effect of N more hosts; needs --like.")
]
LikeOption = Annotated[str | None, Option(metavar="HOST", help="The host that --add-hosts copies.")]
_POLICIES: dict[str, GroupPolicy] = {policy: policy for policy in get_args(GroupPolicy)}


@dataclass(frozen=True)
class MoveFlags:
    keep_zone: Annotated[
        bool | None,
        Option("--keep-zone/--any-zone", help="If unset, an instance that may be pinned keeps its zone."),
    ] = None
    allow_cross_cell: CrossCellOption = False
    group_policy: Annotated[
        list[str] | None,
        Option(
            "--group-policy", metavar="[GROUP=]POLICY", help="Assume it where a group's policy is unknown."
        ),
    ] = None
    exclude: Annotated[
        list[str] | None,
        Option(metavar="NAME", help="Skip the instances with this id, name or project; a glob; repeatable."),
    ] = None
    timeout: Annotated[
        float, Option(metavar="SECONDS", min=0.1, max=86_400, help="The solver's limit of CPU time.")
    ] = MoveOptions.timeout_s

    def build_options(self, snapshot: Snapshot, *, allow_cold: bool = False) -> MoveOptions:
        """Raise InvalidRequest for an unknown policy, or for an `exclude` pattern that matches nothing."""
        assumed_policies = {}
        for text in self.group_policy or ():
            group, _, policy = text.rpartition("=")
            if policy not in _POLICIES:
                raise InvalidRequest(f"--group-policy: {policy!r} is none of {', '.join(_POLICIES)}")
            assumed_policies[group] = _POLICIES[policy]
        excluded_ids = set[str]()
        for pattern, instance_ids in snapshot.match_instances(self.exclude or ()).items():
            if not instance_ids:
                raise InvalidRequest(f"--exclude: no instance has the id, name or project {pattern!r}")
            excluded_ids |= instance_ids
        return MoveOptions(
            self.keep_zone, self.allow_cross_cell, assumed_policies, excluded_ids, allow_cold, self.timeout
        )


with_move_flags = expand_dataclass_options("flags", MoveFlags)


def load_snapshot(fleet: Path | None, amqp_url: str | None) -> Snapshot:
    if fleet is None:
        return run_with_client(fetch_snapshot, None, amqp_url)
    with pause_gc():
        return Snapshot.from_file(read_fleet(fleet))


def build_searches(request: RequestFlags, flavors: Mapping[str, Flavor]) -> dict[str, dict[str, Any]]:
    """Return the request by name: the one size that the flags give, or else each of `flavors`."""
    if "resources" in (search := request.build_params(flavors)):
        return {request.flavor or format_amounts(search["resources"]) or "request": search}
    if not flavors:
        raise InvalidRequest("the config has no flavors: give a size, such as --vcpu 4 --ram 8G")
    return {
        name: {"resources": {}, **replace(request, flavor=name).build_params(flavors)} for name in flavors
    }


def parse_purchase(add_hosts: int | None, like: str | None) -> tuple[int, str] | None:
    """Return the number of hosts to add and their template, or None if neither flag is given."""
    if add_hosts is None and like is None:
        return None
    if add_hosts is None or like is None:
        raise InvalidRequest("--add-hosts N and --like HOST must be given together")
    return add_hosts, like


@contextmanager
def show_progress(label: str) -> Iterator[ProgressCallback]:
    """Yield a callback that updates a progress bar, which is shown only if stderr is a terminal."""
    if not sys.stderr.isatty():
        yield ignore_progress
        return
    with Progress(
        console=Console(stderr=True), transient=True, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        task = progress.add_task(label, total=None)
        yield lambda completed_count, total_count: progress.update(
            task, completed=completed_count, total=total_count
        )
