"""From a docstring or a written page to the site's Markdown, with its formulas typeset."""

import re
from collections.abc import Mapping
from html import escape
from textwrap import dedent

from formulas import pieces

Links = Mapping[str, str]
"""The address of each public name."""

_KEPT = r"(?s:^```.*?^```)|^#.*|\[[^\[\]]*\]\(.*?\)|^\|[-|]+$|^\| | \|(?= |$)"
_PART = re.compile(rf"(?m){_KEPT}|(?<=\n\n) {{4}}(?P<display>.+)|(?P<text>(?:(?!{_KEPT}).)+)")


def prose(text: str, links: Links, *, displayed: bool = False) -> str:
    """One line of Markdown."""
    parts = []
    for source, mathml in pieces(" ".join(text.split()), displayed=displayed):
        if mathml:
            parts.append(f"<span>{mathml}</span>")  # A line that starts with <math> is a block.
        elif len(source) > 1 and source.startswith("`"):
            address = links.get(source[1:-1])
            parts.append(f"[{source}]({address})" if address else source)
        else:
            parts.append(re.sub(r"([*|\[\]])", r"\\\1", escape(source, quote=False)))
    return "".join(parts)


def markdown(docstring: str, links: Links) -> str:
    """`docstring` has had its margin removed, as by `inspect.getdoc`."""
    return "\n\n".join(_paragraph(x, links) for x in re.split(r"\n\n+", docstring) if x.strip())


def typeset(page: str) -> str:
    """A written page. Its code, headings, links and tables' rules stay as they are."""

    def shown(part: re.Match[str]) -> str:
        if part["display"]:
            return _display([part["display"]], {})
        if not part["text"]:
            return part[0]
        found = pieces(part["text"].replace(r"\|", "|"))
        return "".join(f"<span>{x}</span>" if x else text.replace("|", r"\|") for text, x in found)

    return _PART.sub(shown, page)


def _paragraph(text: str, links: Links) -> str:
    heading, _, rest = text.partition("\n")
    if text.startswith(">>>"):
        return f"```pycon\n{text}\n```"
    if text.startswith("- "):
        return "\n".join(f"- {prose(x, links)}" for x in re.split(r"(?m)^- ", text)[1:])
    if re.fullmatch(r"\w+:", heading) and rest.startswith(" "):
        entries = re.split(r"\n(?=\S)", dedent(rest))
        return "\n".join([f"**{heading}**\n", *(f"- {_entry(x, links)}" for x in entries)])
    if text.startswith(" "):
        return _display(dedent(text).splitlines(), links)
    return prose(text, links)


def _entry(text: str, links: Links) -> str:
    if not (named := re.fullmatch(r"([\w*, ]+):\s(.*)", text, re.DOTALL)):
        return prose(text, links)
    names = ", ".join(f"`{name}`" for name in named[1].split(", "))
    return f"{names}: {prose(named[2], links)}"


def _display(lines: list[str], links: Links) -> str:
    """Equations, or a table of cases if each line starts with a name. Wide gaps part the cells."""
    rows = [re.split(r" {2,}", line.strip()) for line in lines]
    if all(len(row) > 1 and re.fullmatch(r"\w+", row[0]) for row in rows):
        header = rows.pop(0) if rows[0][1] == "value" else [""] * min(map(len, rows))
        table = [header, ["---"] * len(header)]
        for name, *cells in rows:
            shown = [prose(cell, links, displayed=True) for cell in cells]
            last = len(header) - 2
            table.append([f"`{name}`", *shown[:last], "&emsp;".join(shown[last:])])
        kind, body = "cases", "\n".join(f"| {' | '.join(row)} |" for row in table)
    else:
        shown = ["&emsp;&emsp;".join(prose(x, links, displayed=True) for x in row) for row in rows]
        kind, body = "equations", "\n\n".join(shown)
    return f'<div class="{kind}" markdown>\n\n{body}\n\n</div>'
