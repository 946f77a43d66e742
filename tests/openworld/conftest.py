import pytest

from tests.openworld.small import write_colours


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("colours"), range(9), 12)


@pytest.fixture(autouse=True)
def no_report(monkeypatch):
    """Plotting takes longer than these runs do."""
    monkeypatch.setattr("mmconsistent.engine.runner.write_report", lambda *args: "left out")
