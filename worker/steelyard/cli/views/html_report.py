"""A simulation as one HTML file without external resources or scripts."""

import html
from base64 import b64encode
from collections.abc import Iterable
from itertools import cycle

from steelyard.cli.output import escape_control_characters
from steelyard.cli.views.simulation import (
    Table,
    build_rejection_table,
    build_summary_table,
    format_headline,
    format_verdict,
)
from steelyard.planning.simulation import Simulation
from steelyard.planning.simulation.plots import (
    COLORS,
    Plot,
    plot_rejections,
    plot_stranded_capacity,
    plot_utilization,
)

_HTML_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Steelyard simulation</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #222; background: #fff; max-width: 76rem;
  margin: 0 auto; padding: 0 1rem 2rem; overflow-wrap: break-word }
h2 { margin-top: 2rem; border-bottom: 1px solid #ccc }
.verdict { font-size: 1.25rem; font-weight: 600; background: #eef5fa; padding: .75rem 1rem }
.table { overflow-x: auto }
table { border-collapse: collapse }
th, td { padding: .25rem .75rem; border-bottom: 1px solid #e5e5e5; text-align: left; vertical-align: top }
.number { text-align: right; font-variant-numeric: tabular-nums }
.legend { position: sticky; top: 0; background: #fff; padding: .5rem 0 }
.legend span { border-left: 1.5rem solid; padding: 0 1.25rem 0 .4rem }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(22rem, 100%), 1fr)); gap: 1rem }
figure { margin: 0 }
figcaption { font-weight: 600 }
img { width: 100% }
</style>
<h1>Steelyard simulation</h1>"""


def render_report(simulation: Simulation) -> str:
    legend = (
        f'<span style="border-color: {color}">{_format_html_text(run.config)}</span>'
        for run, color in zip(simulation.runs, cycle(COLORS))
    )
    has_rejections = any(run.refused for run in simulation.runs)
    verdict, *details = map(_format_html_text, format_verdict(simulation))
    parts = [
        _HTML_HEAD,
        f'<p class="verdict">{verdict}</p>',
        f"<ul>{''.join(f'<li>{line}</li>' for line in details)}</ul>",
        *(f"<p>{_format_html_text(line)}</p>" for line in (format_headline(simulation), *simulation.notes)),
        _render_table(build_summary_table(simulation)),
        f'<p class="legend">{" ".join(legend)}</p>',
        "<h2>Utilization</h2><p>Of the capacity of the hosts that are up and enabled, and of the pools.</p>",
        _render_plots(plot_utilization(simulation)),
        "<h2>Refusals</h2>",
        _render_plots(plot_rejections(simulation)),
        _render_table(build_rejection_table(simulation)) if has_rejections else "<p>Nothing was refused.</p>",
        "<h2>Stranded capacity</h2><p>Free, but on a host that fits no size of this workload that "
        "needs it. For devices: free shares that the running mix of requests cannot use.</p>",
        _render_plots(plot_stranded_capacity(simulation)),
        "</html>\n",
    ]
    return "\n".join(parts)


def _format_html_text(value: str | int | float | None) -> str:
    if isinstance(value, str):
        return html.escape(escape_control_characters(value))
    return "-" if value is None else f"{value:,}" if isinstance(value, int) else f"{value:z,.2f}"


def _render_table(table: Table) -> str:
    headers, rows = table
    styles = [' class="number"' * (not isinstance(value, str)) for value in rows[0]]

    def render_row(tag: str, values: Iterable[str | int | float | None]) -> str:
        cells = (
            f"<{tag}{style}>{_format_html_text(value)}</{tag}>"
            for style, value in zip(styles, values, strict=True)
        )
        return f"<tr>{''.join(cells)}</tr>\n"

    body = "".join(render_row("td", row) for row in rows)
    return f'<div class="table"><table>\n{render_row("th", headers)}{body}</table></div>'


def _render_plots(plots: Iterable[Plot]) -> str:
    figures = (
        f"<figure><figcaption>{_format_html_text(plot.title)}</figcaption>"
        f'<img alt="{_format_html_text(plot.title)}, for each config" '
        f'src="data:image/svg+xml;base64,{b64encode(plot.svg).decode()}"></figure>\n'
        for plot in plots
    )
    return f'<div class="plots">\n{"".join(figures)}</div>'
