"""Results go to stdout, progress and errors to stderr. Users' names stay text in both."""

from collections.abc import Iterable, Sequence

import msgspec
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

# Without these, a table named "[red]" or ":smile:" would be read as markup.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)

# Controls, and the marks that reverse the rest of a line. JSON escapes only the first 32 itself.
_STEERING = [*range(127, 160), *range(0x202A, 0x202F), *range(0x2066, 0x206A)]
_IN_JSON = {code: f"\\u{code:04x}" for code in _STEERING}
_IN_TEXT = {code: ascii(chr(code))[1:-1] for code in [*range(32), *_STEERING] if code != 10}


def plain(value: object, style: str = "") -> Text:
    """Text that cannot steer the terminal."""
    return Text(str(value).translate(_IN_TEXT), style=style)


def say(message: object = "", style: str = "") -> None:
    out.print(plain(message, style))


def note(message: object, style: str = "") -> None:
    err.print(plain(message, style))


def print_json(result: object, *, indent: int = 2) -> None:
    """With an indent of 0, on one line."""
    text = msgspec.json.format(msgspec.json.encode(result, enc_hook=str).decode(), indent=indent)
    print(text.translate(_IN_JSON), flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Columns of integers are grouped in thousands and set to the right."""
    body = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, heading in enumerate(headings):
        numeric = any(isinstance(row[position], int) for row in body)
        table.add_column(plain(heading), justify="right" if numeric else "left", overflow="fold")
    for row in body:
        table.add_row(*(plain(f"{cell:,}" if isinstance(cell, int) else cell) for cell in row))
    # A log has no width, so nothing in it is folded.
    console = out if out.is_terminal else Console(width=10_000)
    console.print(table)
