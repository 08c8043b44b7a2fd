"""TLS client settings that match those of Nova's own clients."""

import ssl
from typing import Any, override

from keystoneauth1.session import TCPKeepAliveAdapter


def create_tls_context(ca_file: str | None) -> ssl.SSLContext:
    """Return a context that verifies the chain and host name against `ca_file`, or the system's CAs."""
    context = ssl.create_default_context(cafile=ca_file or None)
    # Strict mode rejects a CA without the keyUsage extension, which kolla-ansible generates.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return context


class TlsAdapter(TCPKeepAliveAdapter):
    """A transport adapter for a keystoneauth session, with the context of `create_tls_context`."""

    def __init__(self, ca_file: str | None) -> None:
        super().__init__()
        self._context = create_tls_context(ca_file)

    @override
    def build_connection_pool_key_attributes(self, *args: Any, **kwargs: Any) -> Any:
        host_parameters, pool_options = super().build_connection_pool_key_attributes(*args, **kwargs)
        return host_parameters, {**pool_options, "ssl_context": self._context}
