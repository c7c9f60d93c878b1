"""The results of cases, as text for a terminal and as JUnit XML."""

from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import Literal
from xml.etree import ElementTree

from bridge.records.export import line_text
from bridge.records.schema import Row
from bridge.testing.cases.running import Result, Run
from bridge.testing.cases.verdict import as_text

Grade = Literal["ok", "FAIL", "ERROR"]


def grade_of(result: Result, pass_rate: Fraction) -> Grade:
    if result.passes >= pass_rate * len(result.runs):
        return "ok"
    return "FAIL" if any(run.misses for run in result.runs) else "ERROR"


def result_text(result: Result, pass_rate: Fraction, *, shows_passes: bool) -> str:
    rate = f": {_rate(result)}" if len(result.runs) > 1 else ""
    lines = [f"{grade_of(result, pass_rate):6}{_printable(result.case.name)}{rate}"]
    return "\n".join(lines + [f"      {line}" for line in _details(result, shows_passes)])


def junit_xml(suite_name: str, results: Sequence[Result], pass_rate: Fraction) -> bytes:
    """One `testcase` for each case, however often it was repeated."""
    grades = [grade_of(result, pass_rate) for result in results]
    counts = {
        "tests": len(grades),
        "failures": grades.count("FAIL"),
        "errors": grades.count("ERROR"),
    }
    totals = {key: str(count) for key, count in counts.items()}
    totals["time"] = f"{sum(map(_duration_s, results)):.2f}"
    root, name = ElementTree.Element("testsuites", totals), _printable(suite_name)
    suite = ElementTree.SubElement(root, "testsuite", totals, name=name, skipped="0")
    for result, grade in zip(results, grades, strict=True):
        names = {"classname": name, "name": _printable(result.case.name)}
        case = ElementTree.SubElement(suite, "testcase", names, time=f"{_duration_s(result):.2f}")
        properties = ElementTree.SubElement(case, "properties")
        for key, count in (("runs", len(result.runs)), ("passes", result.passes)):
            ElementTree.SubElement(properties, "property", name=key, value=str(count))
        if grade != "ok":
            reasons = [miss for run in result.runs for miss in run.misses]
            reasons += [run.error for run in result.runs if run.error]
            rate = f"{_rate(result)}; " if len(result.runs) > 1 else ""
            tag, message = "failure" if grade == "FAIL" else "error", _printable(rate + reasons[0])
            problem = ElementTree.SubElement(case, tag, message=message)
            problem.text = "\n".join(_details(result, shows_passes=False))
    ElementTree.indent(root)
    return bytes(ElementTree.tostring(root, encoding="utf-8", xml_declaration=True)) + b"\n"


def _rate(result: Result) -> str:
    count = len(result.runs)
    return f"{result.passes} of {count} passed ({100 * result.passes // count}%)"


def _duration_s(result: Result) -> float:
    return float(sum(run.record["duration_s"] for run in result.runs))


def _details(result: Result, shows_passes: bool) -> Iterator[str]:
    for number, run in enumerate(result.runs, 1):
        if shows_passes or not run.has_passed:
            which = f"Call {number}" if len(result.runs) > 1 else "The call"
            yield from (_printable(f"- {why}") for why in [*run.misses, run.error] if why)
            yield f"{which}, to {run.record['agent']} on {run.started_at:%A %Y-%m-%d %H:%M %Z}:"
            yield from map(_printable, _transcript(run))


def _transcript(run: Run) -> Iterator[str]:
    record = run.record
    moments = [(x["starts_s"], x["speaker"], line_text(x)) for x in record["transcript"]]
    moments += [(x["at_s"], x["type"], text) for x in record["events"] if (text := _event_text(x))]
    for at_s, who, what in sorted(moments, key=lambda moment: moment[0]):
        yield f"{at_s:6.1f} s  {who:10}{what}"
    yield f"{record['duration_s']:6.1f} s  {'end':10}{record['end_reason']}"
    if record["summary"]:
        yield f"{'':10}{'summary':10}{record['summary']}"
        yield f"{'':10}{'outcome':10}{as_text(record['outcome'])}"


def _event_text(event: Row) -> str:
    match event["type"]:
        case "keys":
            return str(event["keys"])
        case "tool":
            answer = as_text(event["output"]) if event["outcome"] != "cancelled" else "cancelled"
            return f"{event['name']} {as_text(event['arguments'])} -> {answer}"
        case "transfer":
            return f"{event['destination']}: {event['outcome']}"
        case "hand_over":
            return str(event["agent"])
        case "notice":
            return f"{event['name']} {event['detail']}".strip()
    return ""


def _printable(text: str) -> str:
    """One line that cannot steer a terminal, and has no character that XML forbids."""
    text = " ".join(text.splitlines())
    return "".join(
        sign if sign.isprintable() else " " if sign.isspace() else ascii(sign)[1:-1]
        for sign in text
    )
