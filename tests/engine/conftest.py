import pytest


@pytest.fixture
def no_report(monkeypatch):
    """Drawing takes longer than a toy run does."""
    monkeypatch.setattr("mmconsistent.engine.runner.write_report", lambda *args, **kwargs: "left out")
