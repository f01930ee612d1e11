import warnings

import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from mir_jax.reporting.charts import draw_miou_chart
from mir_jax.reporting.figures import draw_contact_sheet
from mir_jax.reporting.fonts import select_fonts
from tests.files import generate_noise, write_raster, write_toml


@pytest.fixture(autouse=True)
def installed_font(tmp_path, monkeypatch):
    """Make the installed fonts a damaged one, and one that has only the character 森."""
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((500, 900))
    pen.lineTo((1000, 0))
    pen.closePath()
    glyphs = {".notdef": TTGlyphPen(None).glyph(), "forest": pen.glyph()}
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap({ord("森"): "forest"})
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
    builder.setupHorizontalHeader(ascent=900, descent=-100)
    builder.setupNameTable({"familyName": "Forest", "styleName": "Regular"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(tmp_path / "forest.ttf")
    (tmp_path / "damaged.ttf").write_text("not a font")
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: [str(path) for path in tmp_path.glob("*.ttf")])
    monkeypatch.setattr(font_manager.fontManager, "ttflist", list(font_manager.fontManager.ttflist))


def test_missing_glyphs_become_code_points():
    fonts = select_fonts(["forêt", "森林\v"])
    assert fonts.families == ["DejaVu Sans", "Forest"]
    assert fonts.escape_missing("forêt 森林\v") == "forêt 森<U+6797><U+000B>"


def test_picture_gives_no_glyph_warning(tmp_path, caplog):
    write_raster(tmp_path / "画像.tif", generate_noise(3, 16, 16))
    write_raster(tmp_path / "labels.tif", np.uint8(np.eye(16) + 1))
    dataset = write_toml(tmp_path, '[classes]\n"森林" = 1\nsoil = 2', images="画像.tif")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Glyph")
        draw_contact_sheet(dataset, tmp_path / "sheet.png")
    assert "findfont" not in caplog.text


def test_chart_text_stays_text():
    with warnings.catch_warnings(action="error"):
        chart = draw_miou_chart({"森林\v<b>": {1: 50.0, 2: None}})
    assert r">森林\x0b&lt;b&gt;</text>" in chart.decode()
