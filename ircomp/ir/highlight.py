"""The colours of IR text, for terminals, pages and notebooks."""

from __future__ import annotations

import html
import re

#: Each group is a kind of token. The pattern is valid in JavaScript too, less the ``P``s.
TOKEN = re.compile(
    r"(?P<comment>//.*)"
    r'|(?P<string>"(?:[^"\\\n]|\\.)*")'
    r"|(?P<value>%[\w$.-]+)"
    r"|(?P<alias>[#@!^][\w$.]+)"
    r"|(?P<type>\btensor<[^,>]*>?|\b(?:[if]\d+|bf16|index)\b)"
    r"|(?P<op>\b(?:[a-z_]+(?:\.\w+)+|return)\b)"
)
#: For each kind, a terminal's colour number and a CSS colour that suits light and dark pages.
COLOURS = {
    "comment": (90, "#808892"),
    "string": (33, "#b07514"),
    "value": (36, "#1490a8"),
    "alias": (33, "#b07514"),
    "type": (32, "#2f9649"),
    "op": (35, "#a65bdb"),
}


def as_ansi(text: str) -> str:
    codes = {kind: f"\x1b[{number}m" for kind, (number, _) in COLOURS.items()}
    return TOKEN.sub(lambda token: f"{codes[str(token.lastgroup)]}{token[0]}\x1b[0m", text)


def as_html(text: str) -> str:
    parts = []
    end = 0
    for token in TOKEN.finditer(text):
        colour = COLOURS[str(token.lastgroup)][1]
        parts.append(html.escape(text[end : token.start()]))
        parts.append(f'<span style="color:{colour}">{html.escape(token[0])}</span>')
        end = token.end()
    body = "".join(parts) + html.escape(text[end:])
    return f'<pre style="max-height:40em;overflow:auto;white-space:pre">{body}</pre>'
