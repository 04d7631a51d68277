"""The outcome of `verify` as JUnit XML, which CI servers display."""

import re
from pathlib import Path
from xml.etree.ElementTree import Element, ElementTree, SubElement, indent

from qmigrate.errors import UsageError
from qmigrate.runtime.probe import Verification

_NOT_XML = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def write_junit(report: Verification, path: Path) -> None:
    root = Element("testsuites")
    suite = SubElement(
        root,
        "testsuite",
        name="qmigrate verify",
        tests=str(len(report.steps)),
        failures=str(sum(not step.ok for step in report.steps)),
        time=f"{sum(step.milliseconds for step in report.steps) / 1000:.4f}",
    )
    for step in report.steps:
        seconds = f"{step.milliseconds / 1000:.4f}"
        case = SubElement(suite, "testcase", classname="verify", name=step.name, time=seconds)
        if not step.ok:
            text = _NOT_XML.sub("?", step.detail)
            SubElement(case, "failure", message=text.partition("\n")[0]).text = text
    indent(root)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        ElementTree(root).write(path, encoding="utf-8", xml_declaration=True)
    except OSError as error:
        raise UsageError(
            f"Cannot write {path}: {error.strerror}. Give --junit another file."
        ) from None
