"""Generates the files of schemas/ from the structs in steelyard.messages."""

import json
from pathlib import Path

from schemas.generate.asyncapi import build_asyncapi_document
from schemas.generate.json_schema import MESSAGES_FILE, build_document_schema, build_messages_schema
from steelyard.messages.config import Config
from steelyard.messages.fleet_file import FleetFile

OUTPUT_DIRECTORY = Path(__file__).parents[2] / "schemas"


def generate_schemas() -> dict[str, str]:
    """Each file's name and text."""
    documents = {
        "config.schema.json": build_document_schema(Config),
        "fleet.schema.json": build_document_schema(FleetFile),
        MESSAGES_FILE: build_messages_schema(),
        "asyncapi.json": build_asyncapi_document(),
    }
    return {name: json.dumps(document, indent=2) + "\n" for name, document in documents.items()}
