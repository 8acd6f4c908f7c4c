"""The page, with everything inside it and no script."""

from base64 import b64encode
from collections.abc import Sequence
from pathlib import Path

from jinja2 import Environment, PackageLoader

from curverl import files
from curverl.errors import UserError, harmless
from curverl.report.findings import Finding, findings
from curverl.report.frontier import frontier_charts
from curverl.report.paired import movements
from curverl.report.score_charts import score_charts
from curverl.report.sources import read_sources
from curverl.report.tables import Results, percent
from curverl.report.training_charts import training_charts, weighting_charts

_SHOWN_CHARACTERS = 6000


def _data_url(text: str, kind: str) -> str:
    return f"data:{kind};base64,{b64encode(text.encode(errors='replace')).decode()}"


def _abridged(value: object) -> str:
    """The end is kept, since the answer stands there."""
    text, half = str(value), _SHOWN_CHARACTERS // 2
    return (
        text
        if len(text) <= 2 * half
        else f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    )


def write_report(folders: Sequence[Path], out: Path, export: Path | None = None) -> None:
    """`export` is a folder that also gets each chart as SVG and the table in each form."""
    if out.suffix.lower() not in (".html", ".htm"):
        raise UserError(f"--out {out}: the report is one page, so name an .html file")
    sources = read_sources(folders)
    runs, scored = [run for run in sources.runs if run.metrics], sources.scored
    results = Results.of(scored) if scored else None
    tables = (
        {"results.csv": results.csv(), "results.md": results.markdown(), "results.tex": results.latex()}
        if results
        else {}
    )
    charts = {
        "scores": [*frontier_charts(runs), *score_charts(scored)] if scored else [],
        "training": list(training_charts(runs)) if runs else [],
        "weighting": list(weighting_charts(runs)),
    }
    found: dict[tuple[str, str], list[tuple[str, Finding]]] = {}  # Runs with the same trouble share an entry.
    for run in runs:
        for finding in findings(run):
            found.setdefault((finding.claim, finding.advice), []).append((run.label, finding))
    environment = Environment(
        loader=PackageLoader("curverl.report", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": percent, "data_url": _data_url, "abridged": _abridged}
    page = environment.get_template("page.html").render(
        sources=sources,
        results=results,
        tables=tables,
        charts=charts,
        findings=found,
        movements=movements(sources.runs),
    )
    files.write_text(out, harmless(page.replace("\r\n", "\n")))
    if export:
        for name, text in (
            tables | {f"{chart.name}.svg": chart.svg for group in charts.values() for chart in group}
        ).items():
            files.write_text(export / name, text)
