"""Carries out a plan on a live fleet. The claims record its progress, so a second run resumes the first."""

import asyncio
import shlex
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import msgspec

from steelyard.client.base import Client
from steelyard.messages.admin import ClaimView
from steelyard.messages.base import Result
from steelyard.messages.errors import Error, InvalidRequest, Unavailable
from steelyard.planning.migration_command import CommandTemplate, run_command
from steelyard.planning.move_planner import Move

DEFAULT_TIMEOUT_S = 3_600.0
_CLAIM_RENEWAL_INTERVAL_S = 2.0
_UNKNOWN_ADVICE = "both hosts hold it: check where it runs, then use `steelyard finish-move`"

# `done` was moved by an earlier run. `planned` is the status in a dry run. `unknown` keeps both claims.
Status = Literal["moved", "done", "planned", "failed", "unknown", "skipped"]
FAILURE_STATUSES: tuple[Status, ...] = ("failed", "unknown")


class MoveResult(Result):
    instance: str
    source: str
    destination: str
    status: Status
    detail: str | None = None


@dataclass(frozen=True)
class ApplyOptions:
    live_command: CommandTemplate
    cold_command: CommandTemplate | None = None
    concurrency: int = 1
    # After a failure, also start the remaining moves.
    keep_going: bool = False
    dry_run: bool = False
    # Of each migration command.
    timeout_s: float = DEFAULT_TIMEOUT_S

    def build_arguments(self, move: Move) -> list[str]:
        if (template := self.live_command if move.live else self.cold_command) is None:
            raise InvalidRequest(f"the move of {move.instance} cannot be live: give --cold-command")
        return template.build_arguments(move)


async def apply_plan(
    client: Client, moves: Sequence[Move], options: ApplyOptions, on_result: Callable[[MoveResult], object]
) -> None:
    """Claim, migrate and finish each move. `on_result` is called once for each.

    A move waits for the earlier moves that leave its destination or belong to its group.
    """
    for move in moves:
        options.build_arguments(move)
    runner = _MoveRunner(client, options, on_result)
    tasks_by_key: dict[object, list[asyncio.Task[None]]] = defaultdict(list)
    batches: dict[object, list[Move]] = defaultdict(list)
    for move in moves:
        batches[(move.project, move.group) if move.together > 1 else move.instance].append(move)
    tasks = []
    for batch in batches.values():
        group_keys = [(batch[0].project, batch[0].group)] if batch[0].group else []
        dependencies = [
            task for key in (*(move.destination for move in batch), *group_keys) for task in tasks_by_key[key]
        ]
        tasks.append(asyncio.create_task(runner.run_batch(batch, dependencies)))
        for key in (*(move.source for move in batch), *group_keys):
            tasks_by_key[key].append(tasks[-1])
    await asyncio.gather(*tasks)


class _MoveRunner:
    def __init__(
        self, client: Client, options: ApplyOptions, on_result: Callable[[MoveResult], object]
    ) -> None:
        self._client, self._options, self._on_result = client, options, on_result
        self._semaphore = asyncio.Semaphore(options.concurrency)
        self._has_failed = False

    async def run_batch(self, batch: Sequence[Move], dependencies: Sequence[asyncio.Task[None]]) -> None:
        """Claim the moves of `batch` in one request, and migrate them one after another."""
        await asyncio.gather(*dependencies)
        async with self._semaphore:
            pending = list(batch)
            try:
                if self._has_failed and not self._options.keep_going:
                    self._report_all(pending, "skipped")
                else:
                    await self._move_instances(pending)
            except Unavailable as error:
                self._report_all(
                    pending, "unknown", f"{error}; the move may still be claimed, so run it again"
                )
            except Error as error:
                self._report_all(pending, "failed", str(error))

    async def _move_instances(self, pending: list[Move]) -> None:
        """Each move is removed from `pending` as it is reported."""
        resumed_ids, is_group_split = set(), False
        for move in list(pending):
            source = await self._find_claim(move.source, move)
            destination = await self._find_claim(move.destination, move)
            if destination is None:
                if source is None or source.state == "source":
                    self._report_move(
                        pending, move, "failed", "it has left its source since the plan was made"
                    )
            elif destination.state == "destination" and destination.claimed_at:
                resumed_ids.add(move.instance)
            elif source and source.is_reported and (await self._client.get_host(name=move.source)).up:
                self._report_move(pending, move, "unknown", f"both hosts report it; {_UNKNOWN_ADVICE}")
            else:
                if not self._options.dry_run:
                    await self._client.finish_move(instance=move.instance, keep="destination")
                self._report_move(pending, move, "done")
                is_group_split = True
        if self._options.dry_run:
            for move in list(pending):
                self._report_move(pending, move, "planned", shlex.join(self._options.build_arguments(move)))
        while pending:
            await self._claim_destinations(pending)
            move = pending[0]
            status, detail = await self._migrate_instance(pending, move.instance in resumed_ids)
            self._report_move(pending, move, status, detail)
            is_group_split |= status == "moved"
            # Once one member of an affinity group has moved, the others follow it even after a failure.
            if status != "moved" and pending and not is_group_split:
                detail = f"{move.instance}, of its affinity group, did not move"
                if status == "failed" and resumed_ids.isdisjoint(other.instance for other in pending):
                    await self._client.finish_move(
                        instances=tuple(other.instance for other in pending), keep="source"
                    )
                else:
                    detail += "; its destination stays claimed"
                self._report_all(pending, "skipped", detail)

    async def _claim_destinations(self, moves: Sequence[Move]) -> None:
        """It is idempotent for a move that is still claimed."""
        request = msgspec.to_builtins(moves[0].request) | {
            "instances": [move.instance for move in moves],
            "move": True,
            "force_hosts": sorted({move.destination for move in moves}),
            "dry_run": False,
            "preempt": False,
        }
        selections = (await self._client.call("select_destinations", request))["selections"]
        for move, selection in zip(moves, selections, strict=True):
            # A group with several destinations may be assigned to them in another order.
            move.destination = selection["host"]

    async def _migrate_instance(self, pending: Sequence[Move], is_resumed: bool) -> tuple[Status, str | None]:
        """Run the command of the first of `pending`, and end its move if the outcome is known."""
        move = pending[0]
        command = asyncio.create_task(
            run_command(self._options.build_arguments(move), self._options.timeout_s)
        )
        # A migration may outlast claim_ttl_s, so claim again if the claim has expired.
        while not (await asyncio.wait([command], timeout=_CLAIM_RENEWAL_INTERVAL_S))[0]:
            with suppress(Error):
                await self._claim_destinations(
                    [item for item in pending if item.destination == move.destination]
                )
        status, detail = command.result()
        if status == "failed":
            destination = await self._find_claim(move.destination, move)
            if is_resumed:
                status, detail = "unknown", f"{detail}; an earlier run's migration may be in progress"
            elif destination and not destination.claimed_at:
                status, detail = "unknown", f"{detail}; but {move.destination} reports it"
        if status == "unknown":
            return status, f"{detail}; {_UNKNOWN_ADVICE}"
        result = await self._client.finish_move(
            instance=move.instance, keep="destination" if status == "moved" else "source", list_unchanged=True
        )
        if status == "moved" and result.unchanged:
            detail = "its move had already ended, so the hosts' next reports decide where it counts"
        return status, detail

    async def _find_claim(self, host: str, move: Move) -> ClaimView | None:
        claims = (await self._client.list_claims(host=host, instance=move.instance)).claims
        return claims[0] if claims else None

    def _report_move(
        self, pending: list[Move], move: Move, status: Status, detail: str | None = None
    ) -> None:
        pending.remove(move)
        self._has_failed |= status in FAILURE_STATUSES and not self._options.dry_run
        self._on_result(MoveResult(move.instance, move.source, move.destination, status, detail))

    def _report_all(self, pending: list[Move], status: Status, detail: str | None = None) -> None:
        for move in list(pending):
            self._report_move(pending, move, status, detail)
