"""The base class of the asynchronous clients."""

from abc import ABC, abstractmethod
from collections.abc import Coroutine
from typing import Any

from steelyard.messages.methods import AsyncRpcMethods, Method, get_method


class Client(AsyncRpcMethods, ABC):
    async def call(self, method: str, params: Any = None) -> Any:
        """Call `method` with `params` as plain JSON values, and return its result as plain JSON values."""
        return await self._send_request(
            get_method(method), {} if params is None else params, as_builtins=True
        )

    def send(self, method: str, params: Any) -> Coroutine[Any, Any, Any]:
        """Call `method` with its params struct, or a mapping of the fields, and return its result struct."""
        return self._send_request(get_method(method), params, as_builtins=False)

    @abstractmethod
    async def _send_request(self, method: Method, params: Any, *, as_builtins: bool) -> Any: ...
