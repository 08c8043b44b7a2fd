"""The soak's only way to call Steelyard."""

import asyncio
from typing import Any

import steelyard
from steelyard.client.base import Client
from tests.soak.fleet import Json
from tests.soak.invariant_checker import InvariantChecker

_RETRY_DELAY_S = 0.2


class RetryingClient:
    """Retries after Unavailable, as the manual advises, and records each outcome in `checker`."""

    def __init__(self, client: Client, checker: InvariantChecker) -> None:
        self._client, self.checker = client, checker

    async def call_method(self, method: str, params: Json, instance_id: str | None = None) -> Any:
        """Return the result, or None after an error. `instance_id` is the instance that the call changes."""
        checker = self.checker
        while True:
            try:
                result, outcome = await self._client.call(method, params), "ok"
            except steelyard.Error as error:
                result, outcome = None, error.type
                if outcome not in ("NoValidHost", "QuotaExceeded", "Unavailable"):
                    checker.record_violation(
                        "wrong error", f"{method} {instance_id or ''}: {outcome}: {error}"
                    )
            checker.outcomes[outcome] += 1
            if outcome != "Unavailable":
                return result
            if instance_id:
                checker.indeterminate_instances.add(instance_id)
            await asyncio.sleep(_RETRY_DELAY_S)

    async def select_destination(self, request: Json) -> Json | None:
        """Return the selection for the one instance of `request`, or None if no host is valid."""
        response = await self.call_method("select_destinations", request, request["instances"][0])
        return response["selections"][0] if response else None

    async def list_claims(self) -> set[tuple[str, str]]:
        """Return each instance and host that the fleet holds."""
        pages = [await self.call_method("list_claims", {})]
        while cursor := pages[-1].get("next"):
            pages.append(await self.call_method("list_claims", {"after": cursor}))
        return {(claim["instance"], claim["host"]) for page in pages for claim in page["claims"]}
