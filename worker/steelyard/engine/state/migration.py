"""Converts stored records of earlier formats."""

from msgspec.structs import replace

from steelyard.engine.state.record_type import TOKEN_LENGTH, encode_json
from steelyard.engine.state.records import GROUP, INSTANCE, build_group_key
from steelyard.messages.placing import Group


def migrate_records(records: dict[str, str], from_format: int) -> dict[str, str]:
    """Return all `records` in the current format. Version tokens and counters stay the same.

    Every record of format 1 decodes as format 2, so this only fills in what format 2 adds.
    """
    if from_format < 2:
        records = dict(records)
        _migrate_format_1(records)
    return records


def _migrate_format_1(records: dict[str, str]) -> None:
    """Derive each group's policy, and each instance's quota project, from the stored asks."""
    ranked_policies: dict[str, tuple[tuple[float, bool, str], Group]] = {}
    for key, text in records.items():
        if key[0] != INSTANCE.prefix:
            continue
        instance = INSTANCE.decode_record(text)
        if (ask := instance.decode_ask()) and ask.project != instance.project:
            instance = replace(instance, claimed_project=ask.project or "")
            records[key] = text[:TOKEN_LENGTH] + encode_json(instance).decode()
        for member in (instance, instance.destination):
            if member and member.group and member.allocations and (ask := member.decode_ask()) and ask.group:
                # Format 1 keeps the time of a claim only until it is listed. After that, a hard policy wins.
                rank = (member.allocations[0].claimed_at, not ask.group.policy.startswith("soft"), key)
                group_key = GROUP.prefix + build_group_key(member.project, member.group)
                best = ranked_policies.get(group_key)
                if ask.group.name == member.group and (best is None or rank > best[0]):
                    ranked_policies[group_key] = rank, ask.group
    for group_key, (_, policy) in ranked_policies.items():
        if group_key in records:
            records[group_key] = records[group_key][:TOKEN_LENGTH] + encode_json(policy).decode()
