"""A report for other programs: CSV for spreadsheets, and JUnit XML for CI systems."""

import re
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any
from xml.etree import ElementTree

import pandas as pd

from lab.records.files import replacing
from lab.reports.rows import Row, Verdict
from lab.results.sweep import Sweep

_NOT_XML = re.compile(r"\x1b\[[\d;]*m|[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def table_of(rows: Sequence[Row]) -> pd.DataFrame:
    """A sweep's table, with each result's ratio to its baseline."""
    table = Sweep([row.point for row in rows]).table
    table["status"], table["message"] = [r.status for r in rows], [r.message for r in rows]
    table["timed"] = [row.timed for row in rows]
    table["baseline"] = [median(row.baseline.samples) if row.baseline else None for row in rows]
    ratios, columns = (
        [row.ratios or (None,) * 3 for row in rows],
        ["ratio", "ratio_low", "ratio_high"],
    )
    return table.join(pd.DataFrame(ratios, columns=columns, dtype=float))


def write_csv(rows: Sequence[Row], path: Path) -> None:
    with replacing(path) as draft:
        table_of(rows).map(_as_text).to_csv(draft, index=False, encoding="utf-8-sig")


def write_junit(verdict: Verdict, suite_name: str, path: Path) -> None:
    """A wrong or slower result is a failure, and one that did not run is an error."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=_plain(suite_name))
    cases = [(r.name, r.status, r.message, median(r.point.samples or [0])) for r in verdict.rows]
    cases += [
        ("baseline" if verdict.is_finished else "report", "error", " ".join(verdict.gaps), 0)
    ] * bool(verdict.gaps)
    for name, status, message, seconds in cases:
        words = {"classname": _plain(suite_name), "name": _plain(name), "time": f"{seconds:.6f}"}
        case = ElementTree.SubElement(suite, "testcase", words)
        if status != "ok":
            tag, text = "failure" if status in ("slower", "wrong") else "error", _plain(message)
            words = {"type": status, "message": text.partition("\n")[0]}
            ElementTree.SubElement(case, tag, words).text = text
    suite.set("tests", str(len(cases)))
    for tag in ("failure", "error"):
        suite.set(f"{tag}s", str(len(suite.findall(f"*/{tag}"))))
    with replacing(path) as draft:
        ElementTree.ElementTree(root).write(draft, "utf-8", xml_declaration=True)


def _plain(text: str) -> str:
    return _NOT_XML.sub("", text)


def _as_text(cell: Any) -> Any:
    """A spreadsheet would take these for formulas."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@")) else cell
