"""The documented commands: all must parse and name real configs and settings, and the user's path is run."""

import re
import shlex
import shutil
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
from PIL import Image

from mmconsistent.backbones import TimmBackbone
from mmconsistent.classification.views import Augmentation
from mmconsistent.cli.main import build_parser, main
from mmconsistent.engine.config import check_top_level, shipped_configs
from mmconsistent.engine.declared import _find_marker, _parameters, _registered
from mmconsistent.engine.scaling import _UNTYPED_SECTIONS
from mmconsistent.engine.stages import StageSettings, merged_settings
from mmconsistent.engine.units import SettingsOf
from mmconsistent.openworld.fewshot.defence import Defence
from mmconsistent.recipes import load_recipe
from mmconsistent.workflows import fitting
from tests.helpers import ROOT, offline_recipe
from tests.openworld.small import small_recipe, write_colours

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
UNDECLARED_PARTS = _UNTYPED_SECTIONS | {"augment": Augmentation, "defence": Defence}  # no type or annotation names them


def blocks(page):
    return re.findall(r"```(\w+)\n(.*?)```", page.read_text(), re.S)


def commands(text):
    """The arguments that each line passes to the `mmconsistent` command."""
    for line in text.replace("\\\n", " ").splitlines():
        match [word for word in shlex.split(line, comments=True) if not re.match(r"[A-Z_]+=", word)]:
            case ["mmconsistent", *arguments] if "[" not in line or "--cfg-options" in line:
                yield arguments
            case ["tools/dist_train.sh", config, _, *options] | ["tools/slurm_train.sh", _, config, _, *options]:
                yield ["train", config, *options]
            case ["python", "benchmarks/true_boxes.py", *arguments]:
                yield ["train", *arguments]
            case ["tools/dist_test.sh", model, _, "--data", *options]:
                yield ["test", model, "--data", *options]
            case ["tools/dist_test.sh", config, checkpoint, _, *options]:
                yield ["test", config, checkpoint, *options]


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page):
    """As GitHub derives them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def shipped(config):
    return load_recipe(config)


def is_setting(recipe, name, options):
    """Whether each key of the dotted name is in the recipe, or is a parameter of the part that its dict configures."""
    keys, settings, part = name.split("."), recipe, None
    if keys[0] == "stages" and keys[1] in recipe.get("stages", {}):
        stage, keys, part = recipe.stages[keys[1]], keys[2:], StageSettings
        if keys[0] == "model":
            keys, settings, part = keys[1:], stage.get("model", {}), _registered(recipe.model.type).begin_stage
        else:
            settings = merged_settings({key: recipe.get(key, {}) for key in ("batches", "optim_wrapper")}, stage)
    for depth, key in enumerate(keys, 1):
        parameters = _parameters(part) if part else {}
        if key not in settings and key not in parameters and key != "type":
            return False
        settings = settings[key] if isinstance(settings.get(key), dict) else {}
        marker = key in parameters and _find_marker(parameters[key].annotation, SettingsOf)
        kind = options.get(".".join([*keys[:depth], "type"]), settings.get("type"))
        part = marker.part if marker else _registered(kind) or UNDECLARED_PARTS.get(key)
    return True


def inline_options(page):
    """The dotted names after `--cfg-options` in text and tables, except those inside another library's detector."""
    spans = re.findall(r"`--cfg-options ([^`]+)`", prose(page))
    names = (name for span in spans for name in re.findall(r"(\w+\.[\w.]+)=", span))
    return [name for name in names if not name.startswith("model.detector.")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_parse_and_links_lead_somewhere(page):
    for arguments in (found for kind, text in blocks(page) if kind == "bash" for found in commands(text)):
        args = build_parser().parse_args(arguments)
        if arguments[0] == "train" or (arguments[0] == "test" and args.second):
            options = dict(args.cfg_options)
            check_top_level(load_recipe(arguments[1], cfg_options=options) if options else shipped(arguments[1]))
            for name in options:
                assert "." not in name or is_setting(shipped(arguments[1]), name, options), name
    named = [config for config in shipped_configs() if re.search(rf"\b{config}\b", page.read_text())]
    for name in inline_options(page):
        assert any(is_setting(shipped(config), name, {}) for config in named), name
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("name", ["data.flod", "model.fast.backbone.nmae", "stages.fast.batches.augment.flpi"])
def test_a_misspelt_nested_setting_would_be_noticed(name):
    assert not is_setting(shipped("classifier_tiny"), name, {})


def short_and_offline(config, **options):
    return offline_recipe(config, **options | {"max_iters": 3, "image_size": 64})


def test_the_path_from_a_users_folders_runs_as_documented(scenes, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fitting, "load_recipe", short_and_offline)
    monkeypatch.setattr(fitting, "default_size", lambda: "tiny")
    shutil.copytree(scenes, "my-labels")
    (tmp_path / "my-photos").mkdir()
    for number, path in enumerate(sorted((scenes / "train").iterdir())[:12]):
        (tmp_path / f"my-classes/{number % 2}").mkdir(parents=True, exist_ok=True)
        shutil.copy(path, f"my-classes/{number % 2}")
        Image.fromarray(np.array(Image.open(path))[::-1]).save(f"my-photos/{number}.jpg")
    shutil.copy("my-photos/0.jpg", "photo.jpg")

    ran = []
    for kind, text in (block for page in ("own-data", "exporting") for block in blocks(ROOT / f"docs/{page}.md")):
        if kind == "python":
            exec(text, {})
        for arguments in commands(text) if kind == "bash" else ():
            assert main(arguments) == 0, capsys.readouterr().err
            ran.append(arguments)
    assert "mAP with them" in capsys.readouterr().out
    first_screen = [
        found for kind, text in blocks(ROOT / "README.md") if "my-labels" in text for found in commands(text)
    ]
    assert first_screen == ran[:4]


@pytest.mark.parametrize("page", ["few-shot", "discovery", "distillation"])
def test_the_open_world_examples_run_as_documented(page, tmp_path, monkeypatch, capsys):
    def small(config, *, data_root, work_dir, cfg_options, **options):
        return small_recipe(config, data_root, work_dir, 6, cfg_options)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("mmconsistent.training.load_recipe", small)
    monkeypatch.setattr(fitting, "load_recipe", short_and_offline)
    monkeypatch.setattr(fitting, "default_size", lambda: "tiny")
    monkeypatch.setattr(TimmBackbone, "init_weights", lambda self: None)
    monkeypatch.setattr("mmconsistent.openworld.fewshot.predictor.PRETRAINED_SIZE", 28)
    for seed, (folder, classes, count) in enumerate(
        [
            ("my-classes", range(9), 8),
            ("my-test-classes", range(9), 1),
            ("my-examples", [9, 10], 2),
            ("my-photos", [9, 10, 11], 6),
        ]
    ):
        write_colours(tmp_path / folder, classes, count, seed)
    examples = [found for _, text in blocks(ROOT / f"docs/{page}.md") if "my-" in text for found in commands(text)]
    assert examples
    for arguments in examples:
        assert main(arguments) == 0, capsys.readouterr().err


def test_check_and_help_import_no_torch(scenes):
    script = (
        "import sys; from mmconsistent.cli.main import build_parser, main; build_parser().format_help();"
        "assert 'numpy' not in sys.modules; assert main(['check', sys.argv[1], '--json']) == 0;"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script, scenes], check=True, capture_output=True, cwd=ROOT)
