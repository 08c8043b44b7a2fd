"""A worker that discards its history events, to measure the cost of encoding and storing them."""

from steelyard.service.hooks import WorkerHooks
from tests.support.hooked_worker import run_hooked_worker


class DiscardingHooks(WorkerHooks):
    def on_result(self, call, transaction):
        transaction.events.clear()


if __name__ == "__main__":
    run_hooked_worker(DiscardingHooks())
