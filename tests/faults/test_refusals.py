"""Mistakes and unsafe files get one message, a non-zero exit, and change nothing."""

import re
import resource
import shutil
import struct
import subprocess
import sys
import zlib

import pytest
import torch

from mmconsistent.cli.main import main
from mmconsistent.engine.run_folder import RunFolder
from tests.faults.conftest import STEPS
from tests.helpers import ENVIRONMENT


@pytest.fixture
def refusal(capsys):
    def message(*arguments):
        assert main(list(map(str, arguments))) == 2
        return capsys.readouterr().err

    return message


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".log"}


def test_a_folder_that_holds_a_run_or_is_in_use_is_left_alone(task, undisturbed, refusal):
    run = undisturbed(task)
    before, holder = contents(run.folder), RunFolder(run.folder)
    assert "already holds a run" in refusal("train", run.config(), "--work-dir", run.folder)
    holder.claim(resume=True)
    assert "Another run is writing" in run.train("--resume", ranks=2, codes=[2, 2])
    holder.release()
    assert contents(run.folder) == before


def test_changed_data_or_classes_are_refused_by_name(task, undisturbed, new_run, refusal):
    run = new_run(task, own_data=True)
    shutil.copytree(undisturbed(task).folder, run.folder)
    resume = ("train", run.config(), "--work-dir", run.folder, "--resume")
    assert "another split: data.fold was" in refusal(*resume, "--cfg-options", "data.fold=2")
    for labels in (run.folder.parent / "data").rglob("*.json"):
        labels.write_text(labels.read_text().replace('"name": "7"', '"name": "other"').replace("mosaic", "other"))
    assert re.search("Cannot resume.*classes.*other", refusal(*resume), re.S)


class RunsCode:
    def __init__(self, marker):
        self.marker = marker

    def __reduce__(self):
        return self.marker.touch, ()


@pytest.mark.parametrize("kind", ["object", "config code", "type"])
def test_a_checkpoint_runs_nothing_in_any_command(task, kind, undisturbed, refusal, tmp_path, monkeypatch):
    run, marker, unsafe = undisturbed(task), tmp_path / "ran", tmp_path / "run/step_6.pth"
    code = f"open({str(marker)!r}, 'w')\n"
    (tmp_path / "planted.py").write_text(code)
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = torch.load(run.step(STEPS))
    if kind == "type":
        model = checkpoint["meta"]["config"]["model"]
        (model["detector"]["neck"] if task == "detection" else model["backbone"])["norm_cfg"] = {"type": "planted.Norm"}
    else:
        checkpoint["meta"]["config"] = RunsCode(marker) if kind == "object" else code
    unsafe.parent.mkdir()
    torch.save(checkpoint, unsafe)
    root = run.recipe.data.root
    fit = ("detection", "--labeled") if task == "detection" else ("classification", "--data")
    commands = [
        ("test", run.config(), unsafe),
        ("predict", unsafe, root, "--out", tmp_path / "out.csv"),
        ("export", unsafe, "--format", "backbone", "--out", tmp_path / "out.safetensors"),
        ("fit", *fit, root, "--size", "tiny", "--init", unsafe, "--work-dir", tmp_path / "fit"),
        ("train", run.config(), "--init", unsafe, "--work-dir", tmp_path / "new"),
        ("train", run.config(), "--resume", "--work-dir", unsafe.parent),
    ]
    for arguments in commands:
        assert "is refused" in refusal(*arguments)
    assert not marker.exists()


@pytest.mark.parametrize(
    ("option", "meant"),
    [
        ("trian_cfg.max_iters=1", "train_cfg"),
        ("train_cfg.max_itres=1", "max_iters"),
        ("data.imagesize=64", "image_size"),
        ("optim_wrapper.optimizer.weight_decy=0", "weight_decay"),
        ("train_cfg.max_epochs=1", "max_iters"),  # an epoch-based loop, which would never end
    ],
)
def test_a_misspelt_key_gets_the_nearest_valid_one(task, option, meant, new_run, refusal):
    run = new_run(task)
    assert meant in refusal("train", run.config(), "--work-dir", run.folder, "--cfg-options", option)


def test_weights_that_cannot_be_downloaded_say_how_to_supply_a_file(task, new_run, refusal, monkeypatch):
    def offline(*args, **kwargs):
        raise ConnectionError("offline")

    monkeypatch.setattr("timm.models._hub.hf_hub_download", offline)
    run = new_run(task)
    arguments = ("train", run.config(), "--work-dir", run.folder, "--backbone", "test_resnet.r160_in1k")
    assert "pass the first to --backbone" in refusal(*arguments)


def huge_image(root):
    header = b"IHDR" + struct.pack(">2I5B", 13_000, 13_000, 8, 2, 0, 0, 0)
    chunks = [
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in (header, b"IDAT")
    ]
    for name in "ab":
        (root / name).mkdir()
        (root / name / "huge.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def huge_labels(root):
    with (root / "labels.json").open("wb") as file:
        file.write(b'{"images": [')
        file.truncate(3 * 2**30)  # sparse, so it takes no disk


def expanding_xml(root):
    entities = "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(10))
    (root / "Annotations").mkdir()
    (root / "Annotations/a.xml").write_text(f'<!DOCTYPE a [<!ENTITY e0 "x">{entities}]><annotation>&e10;</annotation>')


def capped():
    resource.setrlimit(resource.RLIMIT_DATA, (400 * 2**20,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


@pytest.mark.parametrize(
    ("write", "message"), [(huge_image, "160 megapixels"), (huge_labels, "2048 MiB"), (expanding_xml, "entity")]
)
def test_files_past_the_limits_are_refused_under_a_cap_on_memory_and_time(write, message, tmp_path):
    write(tmp_path)
    check = [sys.executable, "-m", "mmconsistent", "check", tmp_path, "--json"]
    environment = ENVIRONMENT | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run(check, preexec_fn=capped, env=environment, capture_output=True, text=True)
    assert result.returncode in (1, 2)
    assert message in result.stdout + result.stderr
    assert "Traceback" not in result.stderr
