"""A worker that takes one host for 100 times its size, to show that the soak notices overbooking."""

import sys
from pathlib import Path

# It runs as a script, in a directory of its own.
sys.path.insert(0, str(Path(__file__).parents[2]))

from steelyard.service.hooks import WorkerHooks
from tests.soak import fleet
from tests.support.hooked_worker import run_hooked_worker


class OverbookingHooks(WorkerHooks):
    def on_delivery(self, delivery):
        if delivery.routing_key.endswith("host13"):
            total = b'"total":%d' % fleet.VCPUS_PER_HOST
            delivery.body = delivery.body.replace(total, total + b"00")


run_hooked_worker(OverbookingHooks())
