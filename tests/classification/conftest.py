from pathlib import Path

import pytest

from mmconsistent.classification import ClassificationEvaluator
from tests.classification.leaves import write_kaggle


@pytest.fixture(scope="session")
def leaves(tmp_path_factory: pytest.TempPathFactory) -> Path:
    return write_kaggle(tmp_path_factory.mktemp("leaves"))


@pytest.fixture
def no_pictures(monkeypatch: pytest.MonkeyPatch) -> None:
    """Drawing takes longer than these runs do."""
    monkeypatch.setattr(ClassificationEvaluator, "figures", lambda self, model: {})
    monkeypatch.setattr("mmconsistent.engine.runner.write_report", lambda *args, **kwargs: "left out")
