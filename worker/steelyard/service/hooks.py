"""Points in a worker at which tests and benchmarks inject faults. `steelyard worker` uses none."""

from collections.abc import Sequence

from steelyard.amqp.consumer import Delivery
from steelyard.engine.api import Transaction
from steelyard.service.rpc import RpcCall, RpcMessage


class WorkerHooks:
    def on_delivery(self, delivery: Delivery) -> None:
        """Called for each delivery."""

    def on_result(self, call: RpcCall, transaction: Transaction) -> None:
        """Called when the engine has returned a result for `call`."""

    def on_commit_start(self, transactions: Sequence[Transaction]) -> None:
        """Called before `transactions` are sent to Redis."""

    def on_commit_end(self, transactions: Sequence[Transaction]) -> None:
        """Called when Redis has validated `transactions` and committed those that passed."""

    async def on_reply(self, messages: Sequence[RpcMessage]) -> None:
        """Called with the pending messages, before the complete ones are replied to and acknowledged."""
