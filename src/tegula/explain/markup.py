"""Building HTML in which a plain string is always text."""

from __future__ import annotations

import html
from collections.abc import Iterable

from tegula.errors import Loc

COLOURS = 8


class Html(str):
    """Markup. Only `tag` and the page's own files make it."""


Content = str | Iterable["Content"] | None


def tag(selector: str, /, *content: Content, **attributes: str | int | None) -> Html:
    """An element. The selector is its name and its classes, as in "div.card.wide"; `data_at` stands for data-at."""
    name, *classes = selector.split(".")
    given = {"class": " ".join(classes).strip() or None, **attributes}
    listed = "".join(f' {k.replace("_", "-")}="{html.escape(str(v))}"' for k, v in given.items() if v is not None)
    return Html(f"<{name}{listed}>{_rendered(content)}</{name}>")


def colour(number: int) -> str:
    """The class of one of the style sheet's colours, which repeat."""
    return f"c{number % COLOURS}"


def _rendered(content: Content) -> str:
    if isinstance(content, str):
        return content if isinstance(content, Html) else html.escape(content, quote=False)
    return "".join(map(_rendered, content or ()))


class Links:
    """Gives each source line a key. Elements with a key in common light up together."""

    def __init__(self, home: Loc) -> None:
        self._files = {home.file: 0}

    def keys(self, *locs: Loc | None) -> str | None:
        keys = (f"{self._files.setdefault(loc.file, len(self._files))}:{loc.line}" for loc in locs if loc and loc.line)
        return " ".join(dict.fromkeys(keys)) or None

    def label(self, *locs: Loc | None) -> Html:
        """The number of a line, or the range of several."""
        numbers = sorted(loc.line for loc in locs if loc and loc.line)
        return tag("span.at", "-".join(map(str, dict.fromkeys(numbers[:1] + numbers[-1:]))))
