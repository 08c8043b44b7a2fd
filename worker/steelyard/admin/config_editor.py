"""Edits one tag, policy or quota with optimistic concurrency, so that concurrent edits are not lost."""

from collections.abc import Callable, Iterable
from typing import Any

from steelyard.client.base import Client
from steelyard.messages.admin import ConfigAccepted
from steelyard.messages.codec import convert_value
from steelyard.messages.config import Config
from steelyard.messages.config_diff import ConfigChange, diff_configs, get_name_field
from steelyard.messages.errors import Conflict, NotFound
from steelyard.messages.suggestions import format_suggestions
from steelyard.util.retry import retry_with_backoff

MAX_ATTEMPTS = 50
_SECTION_KEYS = {"tag": "tags", "policy": "policies", "quota": "quotas"}


class ConfigSection:
    """The raw items of one config section, by name and in order."""

    def __init__(self, item_type: str, items: Iterable[dict[str, Any]]) -> None:
        self.item_type = item_type
        self.items = {item[get_name_field(_SECTION_KEYS[item_type])]: item for item in items}

    def get_item(self, name: str) -> dict[str, Any]:
        if name not in self.items:
            raise NotFound(
                f"the config has no {self.item_type} {name!r}; {format_suggestions(name, self.items)}"
            )
        return self.items[name]

    def add_item(self, name: str, **fields: Any) -> None:
        if name in self.items:
            raise Conflict(
                f"the {self.item_type} {name!r} exists already: use `steelyard {self.item_type} change`"
            )
        self.items[name] = {"name": name}
        self.update_item(name, **fields)

    def update_item(self, name: str, **fields: Any) -> None:
        """Set `fields` on the item `name`. None leaves a field unchanged, and "" deletes it."""
        updated_item = self.get_item(name) | {
            field: value for field, value in fields.items() if value is not None
        }
        self.items[name] = {field: value for field, value in updated_item.items() if value != ""}

    def remove_item(self, name: str) -> None:
        self.get_item(name)
        del self.items[name]


SectionEdit = Callable[[ConfigSection], None]


async def edit_section(
    client: Client, item_type: str, edit: SectionEdit
) -> tuple[dict[str, Any], list[ConfigChange], ConfigAccepted]:
    """Apply `edit` to the section of `item_type`, retrying on a version conflict.

    Returns the new config, its differences from the old one, and the result of `set_config`.
    """
    retry = retry_with_backoff(Conflict, min_delay_s=0.005, max_delay_s=0.05, max_attempts=MAX_ATTEMPTS)
    async for attempt in retry:
        stored_config = await client.get_config()
        section = ConfigSection(item_type, stored_config.config.get(_SECTION_KEYS[item_type], ()))
        edit(section)
        config = stored_config.config | {_SECTION_KEYS[item_type]: list(section.items.values())}
        with attempt:
            accepted = await client.set_config(
                config=config, if_version=stored_config.version, if_changed=True
            )
    changes = diff_configs(convert_value(stored_config.config, Config), convert_value(config, Config))
    return config, changes, accepted
