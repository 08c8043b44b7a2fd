"""The `when` language of tags and policies, type-checked and compiled to closures."""

from steelyard.engine.conditions.compiler import Condition, parse_condition
from steelyard.engine.conditions.fields import Field

__all__ = ["Condition", "Field", "parse_condition"]
