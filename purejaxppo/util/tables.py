"""Tables as text. The first row is the heading, and what a cell says is never read as markup."""

import csv
import html
import io
import re
import unicodedata
from collections.abc import Sequence

Rows = Sequence[Sequence[object]]


def _greek_name(letter: str) -> str:
    name = unicodedata.name(letter).split()[-1].replace("LAMDA", "LAMBDA")
    return name.capitalize() if letter.isupper() else name.lower()


_MARKDOWN = re.compile(r"[\\`*_\[\]<>|~$&]")
_LATEX = str.maketrans(
    {
        **{sign: f"\\{sign}" for sign in "#$%&_{}"},
        **{sign: f"{{{sign}}}" for sign in "[]*"},  # after a `\\`, these would be its arguments
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "\N{MINUS SIGN}": "$-$",
        # pdflatex knows no Greek letters outside maths, and labels often name a setting by one.
        **{x: f"$\\{_greek_name(x)}$" for x in "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ"},
        **{
            x: f"$\\{name}$"
            for x, name in {"≤": "le", "≥": "ge", "≈": "approx", "∞": "infty"}.items()
        },
    }
)


def as_latex(rows: Rows) -> str:
    """Return a `tabular` with booktabs' rules."""

    def cell(value: object) -> str:
        text = re.sub(r"(?<=-)(?=-)", "{}", _one_line(value).translate(_LATEX))  # no dashes
        return re.sub(r"(?<![^\s(])-(?=\d)", "$-$", text)

    heading, *body = (" & ".join(map(cell, row)) + r" \\" for row in rows)
    opening = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [opening, r"\toprule", heading, r"\midrule", *body, r"\bottomrule", r"\end{tabular}"]
    return "\n".join(lines) + "\n"


def as_markdown(rows: Rows) -> str:
    heading, *body = ([_MARKDOWN.sub(r"\\\g<0>", _one_line(x)) for x in row] for row in rows)
    lines = [heading, ["---"] + ["---:"] * (len(heading) - 1), *body]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def as_csv(rows: Rows) -> str:
    """Return CSV. Text that a spreadsheet would run as a formula gets an apostrophe."""

    def cell(value: object) -> str:
        is_risky = isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))
        return f"'{value}" if is_risky else str(value)

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return text.getvalue()


def as_html(rows: Rows) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        return f"<tr>{''.join(f'<{tag}>{html.escape(str(x))}</{tag}>' for x in cells)}</tr>"

    body = "".join(line("td", row) for row in rows[1:])
    # The classes keep a notebook from reading dollar signs as maths.
    classes = "table tex2jax_ignore mathjax_ignore"
    return f'<div class="{classes}"><table>{line("th", rows[0])}{body}</table></div>'


def as_plain_text(rows: Rows) -> str:
    cells = [list(map(_one_line, row)) for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in cells)


def _one_line(value: object) -> str:
    return " ".join(str(value).split())
