"""Runs batches of calls on an in-memory fleet, and times each call. Started by tests.benchmarks.engine.

Each line of stdin is a JSON list of [method, params]; the reply is a JSON list of durations in seconds. The
script also runs in the environment of the first release, so it keeps to Python 3.11 and knows both layouts.
"""

import json
import sys
import time
from importlib.util import find_spec

import msgspec

from steelyard import NoValidHost
from steelyard.messages.methods import METHODS


def create_call_function():
    now = time.time()
    if find_spec("steelyard.service.local"):
        from steelyard.service.local import LocalService

        return LocalService(lambda: now, seed=1).call
    from steelyard.service.in_memory import InMemoryService
    from steelyard.util.jit import compile_functions

    compile_functions()
    return InMemoryService(lambda: now, seed=1).call_method


def serve_batches():
    call_method = create_call_function()
    for line in sys.stdin:
        calls = [
            (method, msgspec.convert(params, METHODS[method].params)) for method, params in json.loads(line)
        ]
        durations = []
        for method, params in calls:
            started = time.perf_counter()
            try:  # noqa: SIM105, because `suppress` would be timed too
                call_method(method, params)
            except NoValidHost:
                pass
            durations.append(time.perf_counter() - started)
        print(json.dumps(durations), flush=True)


if __name__ == "__main__":
    serve_batches()
