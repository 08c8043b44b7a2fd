"""Placement API helpers for the tests."""

import json
from contextlib import closing
from http.client import HTTPConnection

from tests.benchmarks import nova_peer as peer

HEADERS = {
    "X-Auth-Token": "admin",
    "OpenStack-API-Version": "placement 1.36",
    "Content-Type": "application/json",
}


def send_request(stack, method, path, body):
    with closing(HTTPConnection(peer.LOOPBACK, stack.get_port("placement"), timeout=60)) as http:
        http.request(method, path, body, HEADERS)
        response = http.getresponse()
        return response.status, response.read()


def call_placement(stack, method, path, body=None):
    status, response_body = send_request(stack, method, path, body and json.dumps(body))
    assert status < 300, response_body
    return response_body and json.loads(response_body)


def claim_resources(stack, consumer, amounts):
    allocations = {provider: {"resources": resources} for provider, resources in amounts.items()}
    owner = {"project_id": peer.PROJECT_ID, "user_id": peer.USER_ID, "consumer_generation": None}
    call_placement(stack, "PUT", f"/allocations/{consumer}", {"allocations": allocations, **owner})


def get_allocations(stack, consumer):
    """Return the amounts of `consumer` by provider."""
    return _extract_amounts(call_placement(stack, "GET", f"/allocations/{consumer}"))


def get_selection_allocations(selection):
    """Return the amounts of a Selection's allocation request by provider."""
    return _extract_amounts(json.loads(selection.allocation_request))


def _extract_amounts(document):
    return {provider: allocation["resources"] for provider, allocation in document["allocations"].items()}
