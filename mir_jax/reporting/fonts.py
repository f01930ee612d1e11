"""Find installed fonts for text that Matplotlib's default font cannot draw."""

import contextlib
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from matplotlib import font_manager
from matplotlib.ft2font import FT2Font

_DEFAULT_FAMILY = "DejaVu Sans"  # Bundled with Matplotlib.


@dataclass(frozen=True)
class FontSelection:
    """Font families in order of preference, and the characters that none of them has."""

    families: list[str]
    missing_characters: set[str]

    def escape_missing(self, text: str) -> str:
        """Replace each character of `text` that has no glyph with its code point, such as `<U+68EE>`."""
        return "".join(f"<U+{ord(char):04X}>" if char in self.missing_characters else char for char in text)


def _find_missing_characters(font_path: str, characters: set[str]) -> set[str]:
    font = FT2Font(font_path)
    return {character for character in characters if not font.get_char_index(ord(character))}


def select_fonts(texts: Iterable[str]) -> FontSelection:
    """Return the default font, followed by the installed fonts that have characters of `texts` which it lacks."""
    characters = set("".join(texts))
    controls = {character for character in characters if unicodedata.category(character) in ("Cc", "Cs")}
    families = [_DEFAULT_FAMILY]
    missing = _find_missing_characters(font_manager.findfont(_DEFAULT_FAMILY), characters - controls)
    # Matplotlib's own font list is cached, and so lacks any font that was installed after its first use.
    paths = font_manager.findSystemFonts() if missing else []
    for path in sorted(paths, key=lambda path: ("regular" not in path.lower(), "sans" not in path.lower(), path)):
        with contextlib.suppress(OSError, RuntimeError):  # The font is damaged, or is a bitmap font.
            still_missing = _find_missing_characters(path, missing)
            family = FT2Font(path).family_name
            if still_missing != missing and not family.replace(" ", "").lstrip(".").startswith("LastResort"):
                font_manager.fontManager.addfont(path)
                families.append(family)
                missing = still_missing
        if not missing:
            break
    return FontSelection(families, missing | controls)
