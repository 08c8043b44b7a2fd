"""Names stay text in every table and in the report, which a real browser opens."""

import html
import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.planning.fleets import make_host, make_instance

UNSAFE_NAME = "=1+1<img src=x onerror=alert(1)>\x1b[31m\x9b$x^$[bold]"
ESCAPED_NAME = r"=1+1<img src=x onerror=alert(1)>\x1b[31m\x9b$x^$[bold]"
# The report allows no script, so an enclosing page inspects it.
INSPECTOR_HTML = """<iframe src="report.html" width="WIDTH" height="800"></iframe><pre></pre><script>
onload = () => {
  const page = frames[0].document, all = selector => [...page.querySelectorAll(selector)];
  const inked = image => {
    const canvas = document.createElement("canvas").getContext("2d");
    canvas.drawImage(image, 0, 0, 300, 150);
    const pixels = canvas.getImageData(0, 0, 300, 150).data;
    return pixels.some((red, at) => at % 4 == 0 && Math.abs(red - pixels[at + 2]) > 60);
  };
  document.querySelector("pre").textContent = JSON.stringify({
    plots: all("img").map(image => [image.previousSibling.textContent, inked(image)]),
    opening: all("h1 + p, h1 + p + ul li").map(item => item.textContent),
    cells: all("th, td, .legend span").map(cell => cell.textContent),
    fetched: frames[0].performance.getEntriesByType("resource").length,
    outside: all("script, link, [href], [src]:not([src^='data:'])").length,
    overflows: page.documentElement.scrollWidth > page.documentElement.clientWidth,
  });
};
</script>"""


@pytest.fixture
def unsafe_names_cli(fleet_cli_factory):
    hosts = (
        make_host(
            UNSAFE_NAME + "a",
            16,
            make_instance(UNSAFE_NAME, 4, group=UNSAFE_NAME),
            make_instance(UNSAFE_NAME + "x", 4),
            make_instance(UNSAFE_NAME + "y", 7),
            zone=UNSAFE_NAME,
        ),
        make_host(UNSAFE_NAME + "b", 8, zone=UNSAFE_NAME + "z"),
    )
    return fleet_cli_factory(
        *hosts, flavors=[{"name": UNSAFE_NAME + str(n), "resources": {"VCPU": n}} for n in (2, 99)]
    )


def inspect_report(directory, width):
    (directory / "inspector.html").write_text(INSPECTOR_HTML.replace("WIDTH", str(width)))
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    )
    command = [
        shutil.which("chromium") or "chromium",
        *flags.split(),
        f"--user-data-dir={directory / 'profile'}",
    ]
    command += ["--no-sandbox"] * (os.geteuid() == 0) + [(directory / "inspector.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    return json.loads(html.unescape(re.search("<pre>(.*?)</pre>", page)[1]))


def test_report_renders_in_browser(unsafe_names_cli, file_writer, tmp_path):
    config = file_writer(UNSAFE_NAME + ".yaml", "filter_scheduler: {cpu_weight_multiplier: -1}")
    runs = unsafe_names_cli.run_json("simulate", "--config", config, "--report", tmp_path / "report.html")[
        "runs"
    ]
    inspection = inspect_report(tmp_path, width=400)
    titles = ["VCPU in use", "Hosts in use", "Instances refused so far", "VCPU stranded"]
    assert inspection["plots"] == [[title, True] for title in titles]
    assert "refuses" in inspection["opening"][0]
    assert inspection["opening"][2].startswith(ESCAPED_NAME + ": ")
    assert "cpu_weight_multiplier: default -> -1" in inspection["opening"][2]
    assert inspection["cells"][:3] == ["CONFIG", "current", ESCAPED_NAME]
    assert inspection["cells"][6:9] == ["refused", *(str(run["refused"]) for run in runs)]
    assert ESCAPED_NAME + "2" in inspection["cells"]
    assert (inspection["fetched"], inspection["outside"], inspection["overflows"]) == (0, 0, False)


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        (["capacity"], 0),
        (["drain", UNSAFE_NAME + "a"], 3),
        (["rebalance"], 0),
        (["simulate"], 0),
        (["failover"], 3),
        (["forecast", "--growth", "5%"], 0),
    ],
)
def test_terminal_output_escapes_names(unsafe_names_cli, arguments, status):
    assert ESCAPED_NAME in unsafe_names_cli(*arguments, status=status).output
    for output in (
        unsafe_names_cli(*arguments, *extra_arguments, status=status).output
        for extra_arguments in ([], ["--json"])
    ):
        assert output.replace("\n", "").isprintable()


def test_only_report_option_requires_report_extra(example_cli, monkeypatch, tmp_path):
    for name in ("steelyard.cli.views.html_report", "steelyard.planning.simulation.plots"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "needs the extra steelyard[report]" in example_cli.run_expecting_error(
        "simulate", "--report", tmp_path / "r.html"
    )
    example_cli("simulate", "--arrivals", 3)
