import inspect
import re
from pathlib import Path

import pytest

import steelyard

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "python.md").read_text()


def test_example_output_matches_its_comments(capsys):
    source = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
    exec(source, {})
    expected_lines = re.findall(r"print\(.*  # (.*)", source)
    for expected, actual in zip(expected_lines, capsys.readouterr().out.splitlines(), strict=True):
        assert actual.startswith(expected.removesuffix("..."))


@pytest.mark.parametrize("name", steelyard.__all__)
def test_every_export_is_documented_with_its_parameters(name):
    export = getattr(steelyard, name)
    if inspect.isclass(export):
        assert re.search(rf"`(steelyard\.)?{name}`", PAGE)
    else:
        parameters = [p.replace(annotation=p.empty) for p in inspect.signature(export).parameters.values()]
        assert f"steelyard.{name}{inspect.Signature(parameters)}`" in PAGE


async def test_embedded_client_reads_a_fleet_file():
    async with steelyard.embedded(ROOT / "examples" / "fleet.yaml") as client:
        assert (await client.get_status()).up > 0
