from pathlib import Path


def write_report(runs: list[Path]) -> Path:
    return runs[0] / "report.html"
