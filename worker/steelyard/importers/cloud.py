"""Reads a cloud through Nova's and Placement's REST APIs. Apart from authentication, it sends only GET."""

import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

import openstack
from keystoneauth1.exceptions import AuthPluginException, ClientException, Unauthorized
from keystoneauth1.exceptions import Forbidden as HttpForbidden
from keystoneauth1.exceptions.http import from_response
from openstack.exceptions import ConfigException, SDKException
from yarl import URL

from steelyard.formats.json import load_json
from steelyard.formats.text import prefix_errors
from steelyard.importers.exports import Exports
from steelyard.importers.merge.placement import SHARING_TRAIT
from steelyard.importers.sources.openstack_rest import find_next_page_url, read_rest_body
from steelyard.messages.codec import convert_value
from steelyard.messages.errors import Forbidden, InvalidRequest, Unavailable
from steelyard.openstack.tls import TlsAdapter

_Body = dict[str, Any]

_DEFAULT_TIMEOUT_S = 120
_RETRY_COUNT = 2
_MAX_CONCURRENT_REQUESTS = 8
# 2.61 adds extra specs to the flavor list, and 2.100 scheduler hints to the server list.
_MIN_COMPUTE_VERSION, _MAX_COMPUTE_VERSION = (2, 61), (2, 100)
# 2.88 removes the sizes and the CPU description from the hypervisor list.
_MAX_HYPERVISOR_VERSION = (2, 87)
# 1.14 adds provider trees.
_PLACEMENT_VERSION = (1, 14)
# collection: (path, query)
_COMPUTE_COLLECTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "hypervisors": ("/os-hypervisors/detail", {}),
    "services": ("/os-services", {"binary": "nova-compute"}),
    "aggregates": ("/os-aggregates", {}),
    "flavors": ("/flavors/detail", {"is_public": "None"}),
    "servers": ("/servers/detail", {"all_tenants": 1}),
    "server_groups": ("/os-server-groups", {"all_projects": 1}),
}


def read_cloud(name: str, exports: Exports) -> None:
    """Read the cloud that clouds.yaml calls `name` into `exports`."""
    # keystoneauth logs a failed discovery before it raises the error that is reported here.
    logging.getLogger("keystoneauth").addHandler(logging.NullHandler())
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            openstack.connect(cloud=name, app_name="steelyard") as connection,
        ):
            _configure_session(connection.session)
            for path, body in chain(
                _iter_compute_bodies(connection.compute),
                _iter_placement_bodies(connection.placement, exports),
            ):
                with prefix_errors(f"cloud {name}: {path}"):
                    read_rest_body(Path(path), body, exports)
    except (ConfigException, AuthPluginException) as error:
        raise InvalidRequest(f"--os-cloud {name}: {error}") from None
    except (Unauthorized, HttpForbidden) as error:
        raise Forbidden(
            f"cloud {name}: HTTP {error.http_status} from {error.url}; check credentials and admin role"
        ) from None
    except (ClientException, SDKException) as error:
        raise Unavailable(f"cloud {name}: {error}") from None


def _configure_session(session: Any) -> None:
    session.timeout = session.timeout or _DEFAULT_TIMEOUT_S
    # `verify` is the path of a CA file, or whether to use the system's CAs.
    if session.verify:
        try:
            session.mount("https://", TlsAdapter(None if session.verify is True else session.verify))
        except OSError as error:
            raise InvalidRequest(f"cacert {session.verify} is unusable: {error.strerror}") from None


def _iter_compute_bodies(compute: Any) -> Iterator[tuple[str, _Body]]:
    cloud_version = compute.get_endpoint_data().max_microversion or (2, 1)
    if cloud_version < _MIN_COMPUTE_VERSION:
        raise InvalidRequest(
            f"--os-cloud requires compute API version {_format_version(_MIN_COMPUTE_VERSION)}, and the cloud "
            f"has {_format_version(cloud_version)}; import exported files instead"
        )
    for collection, (path, query) in _COMPUTE_COLLECTIONS.items():
        version = min(
            cloud_version, _MAX_HYPERVISOR_VERSION if collection == "hypervisors" else _MAX_COMPUTE_VERSION
        )
        yield from ((path, body) for body in _iter_pages(compute, version, collection, path, query))


def _iter_pages(
    compute: Any, version: tuple[int, int], collection: str, path: str, query: dict[str, Any]
) -> Iterator[_Body]:
    """Yield each page. Only the marker of a `next` link is used: behind a proxy its host may be wrong."""
    seen_ids: set[str] = set()
    while True:
        body = _fetch_body(compute, version, path, query)
        if collection not in body:
            raise Unavailable(f"the response to GET {path} has no `{collection}`")
        yield body
        previous_count = len(seen_ids)
        seen_ids.update(str(item.get("id")) for item in body[collection])
        if next_url := find_next_page_url(body, collection):
            query = query | {"marker": URL(next_url).query.get("marker")}
        elif collection == "server_groups" and body[collection]:  # It has offsets, and no links.
            query = query | {"offset": query.get("offset", 0) + len(body[collection])}
        else:
            return
        if len(seen_ids) == previous_count:
            raise Unavailable(f"GET {path} returned the same page twice")


def _iter_placement_bodies(placement: Any, exports: Exports) -> Iterator[tuple[str, _Body]]:
    """Yield the providers, then their details. The caller reads each body into `exports` before the next."""

    def fetch_details(path: str) -> tuple[str, _Body]:
        return path, _fetch_body(placement, _PLACEMENT_VERSION, path, allow_missing=True)

    providers = _fetch_body(placement, _PLACEMENT_VERSION, "/resource_providers")
    if "resource_providers" not in providers:
        raise Unavailable("the response to GET /resource_providers has no `resource_providers`")
    yield "/resource_providers", providers
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as executor:
        for collection in ("inventories", "usages", "traits", "aggregates"):
            has_sharing_provider = any(SHARING_TRAIT in traits for traits in exports.provider_traits.values())
            if collection != "aggregates" or has_sharing_provider:
                paths = [
                    f"/resource_providers/{provider['uuid']}/{collection}"
                    for provider in providers["resource_providers"]
                ]
                yield from executor.map(fetch_details, paths, buffersize=4 * _MAX_CONCURRENT_REQUESTS)


def _fetch_body(
    proxy: Any,
    version: tuple[int, int],
    path: str,
    query: dict[str, Any] | None = None,
    *,
    allow_missing: bool = False,
) -> _Body:
    """GET `path`. With `allow_missing`, a resource that has been deleted since it was listed is empty."""
    response = proxy.get(
        path,
        params=query,
        microversion=_format_version(version),
        connect_retries=_RETRY_COUNT,
        status_code_retries=_RETRY_COUNT,
        retriable_status_codes=[429, 502, 503, 504],
    )
    if allow_missing and response.status_code == 404:
        return {}
    if not response.ok:
        raise from_response(response, "GET", response.url)
    with prefix_errors(f"GET {path}"):
        return convert_value(load_json(response.content.decode(errors="replace")), _Body)


def _format_version(version: tuple[int, int]) -> str:
    return ".".join(map(str, version))
