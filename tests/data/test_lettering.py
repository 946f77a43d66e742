import warnings

import numpy as np
import pytest

from mmconsistent.data.drawing import draw_boxes
from mmconsistent.data.lettering import legible, lettering
from mmconsistent.reports.pictures import as_picture, new_figure
from mmconsistent.reports.table import write_tables

PAIRS = [("安全帽", "裂纹钢"), ("बकर", "कमल"), ("แมว", "นกก"), ("고양이", "강아지"), ("ねこ", "いぬ")]


def drawn(name):
    return np.array(draw_boxes(np.zeros((400, 400, 3), np.uint8), [[50, 50, 300, 300]], [name], [0]))


@pytest.mark.parametrize(("name", "other"), PAIRS)
def test_names_of_one_script_and_length_look_different(name, other):
    pytest.importorskip("weblate_fonts")
    assert legible(name) == name
    assert (drawn(name) != drawn(other)).any()


def test_plots_have_the_letters_too():
    pytest.importorskip("weblate_fonts")
    figure = new_figure(3, 2)
    figure.subplots().set_yticks(range(len(PAIRS)), [name for name, _ in PAIRS])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph .* missing")
        assert as_picture(figure).size == (300, 200)


def test_a_letter_that_no_font_has_is_given_by_its_code(monkeypatch):
    monkeypatch.setattr("mmconsistent.data.lettering._font_with", lambda letter: letter.isascii())
    assert legible("a 猫\n") == "a [U+732B]"


def test_no_part_of_a_line_is_cut_off():
    ink = np.array(lettering("Ågy", 40))
    assert ink.any() and not ink[[0, -1]].any()


def test_latex_tables_hold_names_as_text(tmp_path):
    write_tables({"[a] <b>|c --d": {10: {1: 0.2}}}, tmp_path)
    assert r"{[}a{]} \textless{}b\textgreater{}\textbar{}c -{}-d & 20.0 \\" in (tmp_path / "table.tex").read_text()
