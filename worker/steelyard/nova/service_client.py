"""The base of the clients for OpenStack's HTTP APIs, authenticated as a section of nova.conf says."""

import asyncio
import re
from typing import Any, ClassVar, Self

import msgspec
from keystoneauth1 import exceptions, loading
from keystoneauth1.adapter import Adapter

from steelyard.messages.errors import InvalidRequest, Unavailable
from steelyard.messages.json_depth import check_json_depth
from steelyard.openstack.nova_conf import NovaConf
from steelyard.openstack.tls import TlsAdapter

_DEFAULT_TIMEOUT_S = 120.0
# The connection pool size of `requests`.
_MAX_CONCURRENT_REQUESTS = 10
_SERVICE_TYPES = {"placement": "placement", "neutron": "network"}
# OpenSSL's part of an error message. The rest may quote a URL with a password.
_TLS_CAUSE_PATTERN = re.compile(r"\[SSL: \w+\] ([^(]+)")


class ResourceNotFoundError(Unavailable):
    """The service responded with status 404."""


class ServiceClient:
    # In lowercase, also the section of nova.conf.
    service_name: ClassVar[str]
    headers: ClassVar[dict[str, str]] = {}

    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    @classmethod
    def from_conf(cls, conf: NovaConf) -> Self:
        return cls(_create_adapter(conf, cls.service_name.lower()))

    async def _get_json[T](self, path: str, response_type: type[T]) -> T:
        response = await self._send_request("GET", path)
        if response.status_code == 400:
            raise InvalidRequest(f"{self.service_name} rejects one of its names or request groups")
        if response.status_code != 200:
            error_type = ResourceNotFoundError if response.status_code == 404 else Unavailable
            raise error_type(f"{self.service_name} responded with status {response.status_code}")
        try:
            check_json_depth(response.content)
            return msgspec.json.decode(response.content, type=response_type)
        except msgspec.DecodeError:
            raise Unavailable(f"the {self.service_name} endpoint returned a malformed response") from None

    async def _send_request(self, method: str, path: str, **options: Any) -> Any:
        options |= {
            "headers": {"Accept": "application/json", **self.headers},
            "raise_exc": False,
            "log": False,
        }
        try:
            async with self._semaphore:
                return await asyncio.to_thread(self._adapter.request, path, method, **options)
        except exceptions.ClientException as error:
            tls_cause = _TLS_CAUSE_PATTERN.search(str(error))
            cause = type(error).__name__ + (f": {tls_cause[1].strip()}" if tls_cause else "")
            raise Unavailable(f"cannot reach {self.service_name} or Keystone: {cause}") from None


def _create_adapter(conf: NovaConf, section: str) -> Adapter:
    def get_option(key: str) -> Any:
        return conf.get_value(section, key) or None

    is_insecure = conf.get_bool(section, "insecure")
    session = loading.session.Session().load_from_options(
        auth=_load_auth_plugin(conf, get_option("auth_section") or section),
        insecure=is_insecure,
        cacert=get_option("cafile"),
        cert=get_option("certfile"),
        key=get_option("keyfile"),
        timeout=conf.get_float(section, "timeout") or _DEFAULT_TIMEOUT_S,
        app_name="steelyard",
    )
    if not is_insecure:
        try:
            session.session.mount("https://", TlsAdapter(get_option("cafile")))
        except OSError as error:
            raise InvalidRequest(f"nova.conf: [{section}] cafile is unusable: {error.strerror}") from None
    return Adapter(
        session,
        service_type=get_option("service_type") or _SERVICE_TYPES[section],
        service_name=get_option("service_name"),
        interface=conf.get_list(section, "valid_interfaces", ("internal", "public")),
        region_name=get_option("region_name"),
        endpoint_override=get_option("endpoint_override"),
    )


def _load_auth_plugin(conf: NovaConf, section: str) -> Any:
    def get_option_value(option: Any) -> Any:
        names = [option.dest, *(deprecated_option.dest for deprecated_option in option.deprecated)]
        return next(filter(None, (conf.get_value(section, name) for name in names)), option.default)

    name = conf.get_value(section, "auth_type") or conf.get_value(section, "auth_plugin")
    if not name:
        raise InvalidRequest(f"nova.conf: [{section}] auth_type is not set")
    try:
        return loading.get_plugin_loader(name).load_from_options_getter(get_option_value)
    except exceptions.NoMatchingPlugin:
        raise InvalidRequest(f"nova.conf: [{section}] auth_type names no installed plugin") from None
    except (exceptions.MissingRequiredOptions, exceptions.OptionError) as error:
        raise InvalidRequest(f"nova.conf: [{section}]: {error}") from None
