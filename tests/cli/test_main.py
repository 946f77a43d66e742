"""What every command shares: repeated options, and --import."""

import argparse
import sys

import pytest

from mmconsistent.cli.main import COMMANDS, build_parser, main
from mmconsistent.engine.checkpoint import load_checkpoint, save_checkpoint
from mmconsistent.engine.registry import MODELS
from mmconsistent.errors import RunStopped
from tests.helpers import ROOT

OWN_NECK = """
from mmdet.models import FPN
from mmengine.registry import MODELS

print("a line that must stay out of the JSON")
MODELS.register_module("OwnNeck", module=FPN)
"""


def options_of(parser):
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from options_of(command)
        elif action.option_strings and action.nargs != 0:
            yield parser, action


@pytest.mark.parametrize("command", COMMANDS)
def test_every_option_given_twice_is_joined_or_refused(command):
    for parser, action in options_of(build_parser([command])):
        namespace = argparse.Namespace(**{action.dest: action.default})
        try:
            for value in ("first", "second"):
                action(parser, namespace, [value] if action.nargs in ("+", "*") else value)
        except argparse.ArgumentError as error:
            assert "given twice, as 'first' and as 'second'" in str(error)
        else:
            assert getattr(namespace, action.dest) == ["first", "second"], action.option_strings


def test_lists_replace_their_default_and_a_repeated_value_is_harmless():
    arguments = "sweep demo --percents 1 --folds 2 --folds 3 4 --work-dir a --work-dir a --import b --import c"
    args = build_parser().parse_args(arguments.split())
    assert (args.folds, args.work_dir, args.imports) == ([2, 3, 4], "a", ["b", "c"])


def test_a_setting_given_twice_is_refused(capsys):
    assert main(["train", "demo", "--cfg-options", "data.fold=1", "--cfg-options", "data.fold=2"]) == 2
    assert "data.fold twice, as 1 and as 2" in capsys.readouterr().err


def test_an_option_may_stand_between_a_config_and_its_model():
    args = build_parser().parse_args(["test", "demo", "--data-root", "data", "run"])
    assert (args.first, args.second) == ("demo", "run")


@pytest.fixture
def own_model(detection_run, tmp_path, monkeypatch):
    """In the current folder: best.pth, whose neck is registered by own_parts/necks.py."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_parts").mkdir()
    (tmp_path / "own_parts/__init__.py").touch()
    (tmp_path / "own_parts/necks.py").write_text(OWN_NECK)
    checkpoint = load_checkpoint(detection_run)
    checkpoint.meta.config["model"]["detector"]["neck"]["type"] = "OwnNeck"
    checkpoint.meta.config["custom_imports"]["imports"].append("own_parts.necks")
    save_checkpoint(tmp_path / "best.pth", checkpoint)
    yield "best.pth"
    MODELS.module_dict.pop("OwnNeck", None)
    for name in ("own_parts", "own_parts.necks"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize(
    ("command", "module"),
    [
        ("test --data {scenes}", "own_parts/necks.py"),
        ("predict {scenes}/val --out found.json", "own_parts.necks"),
        ("export --format detector --out plain.pth", "own_parts.necks"),
    ],
)
def test_a_users_module_is_imported_only_when_named(command, module, own_model, scenes, capsys):
    name, *options = command.format(scenes=scenes).split()
    assert main([name, own_model, *options]) == 2
    assert "add --import own_parts.necks, or" in capsys.readouterr().err
    assert "own_parts" not in sys.modules
    assert main([name, own_model, *options, "--import", module, "--import", "own_parts.necks"]) == 0
    assert "a line that" not in capsys.readouterr().out


def test_a_config_that_names_a_users_module_points_to_the_option(own_model, scenes, tmp_path, capsys):
    (tmp_path / "own.py").write_text(
        f"_base_ = {str(ROOT / 'configs/demo.py')!r}\ncustom_imports = dict(imports=['own_parts.necks'])"
    )
    arguments = ["test", "own.py", own_model, "--data-root", str(scenes)]
    assert main(arguments) == 2
    assert "No module named 'own_parts'. If it is your own, name it with --import" in capsys.readouterr().err
    assert main([*arguments, "--import", "own_parts/necks.py"]) == 0


@pytest.mark.parametrize(
    ("module", "message"),
    [
        ("nothing.py", "there is no nothing.py"),
        ("own_parts.nothing", "No module named 'own_parts.nothing'"),
        ("broken.py", "broken.py, line 1"),
        ("json.py", "another module named 'json'"),
    ],
)
def test_a_module_that_does_not_import_gets_a_message(module, message, own_model, tmp_path, capsys):
    (tmp_path / "broken.py").write_text("def")
    (tmp_path / "json.py").touch()
    assert main(["export", own_model, "--format", "onnx", "--out", "a.onnx", "--import", module]) == 2
    assert message in capsys.readouterr().err


def test_a_rank_that_was_stopped_does_not_hold_up_its_launcher(monkeypatch):
    def stopped(_):
        raise RunStopped("Stopped and saved.")

    slept = []
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr("time.sleep", slept.append)
    monkeypatch.setattr("mmconsistent.cli.train.run", stopped)
    assert main(["train", "demo"]) == 2
    assert 0 < sum(slept) < 10  # torchrun kills it after 30 seconds
