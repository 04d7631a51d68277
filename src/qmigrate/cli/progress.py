"""Progress on stderr: bars on a terminal, plain lines in a log."""

import time

from rich import progress

from qmigrate.cli.output import err, note, plain

_SECONDS_BETWEEN_LINES = 5
_MOST_BARS = 8


class ShownProgress:
    def __init__(self) -> None:
        self._display = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.TaskProgressColumn(),
            progress.TextColumn("{task.fields[rows]:,} rows", justify="right"),
            progress.TextColumn("{task.fields[rate]:,.0f}/s", justify="right"),
            progress.TimeRemainingColumn(),
            console=err,
            transient=True,
            disable=not err.is_terminal,
        )
        self._bars: dict[str | None, progress.Task] = {}  # None is the whole pass
        self._last_line = 0.0

    def step(self, message: str) -> None:
        note(message)

    def begin(self, title: str, sizes: dict[str, int]) -> None:
        tables = "1 table" if len(sizes) == 1 else f"{len(sizes):,} tables"
        note(f"{title}: {tables}, {sum(sizes.values()) / 1e6:,.1f} MB")
        self._last_line = time.monotonic()
        for name in sorted(sizes, key=sizes.__getitem__, reverse=True)[:_MOST_BARS]:
            self._add_bar(name, sizes[name])
        self._add_bar(None, sum(sizes.values()))
        self._display.start()

    def advance(self, collection: str, size: int, rows: int) -> None:
        for bar in filter(None, map(self._bars.get, (collection, None))):
            done = bar.fields["rows"] + rows
            self._display.update(bar.id, advance=size, rows=done, rate=done / (bar.elapsed or 1))
        if not err.is_terminal and time.monotonic() > self._last_line + _SECONDS_BETWEEN_LINES:
            self._last_line, whole = time.monotonic(), self._bars[None]
            left = (whole.elapsed or 0) * (whole.remaining or 0) / max(whole.completed, 1)
            note(
                f"{whole.percentage:.0f}%: {whole.fields['rows']:,} rows, "
                f"{whole.fields['rate']:,.0f} a second, about {left:,.0f} s left"
            )

    def end(self) -> None:
        if err.is_terminal:
            self._display.stop()
        while self._bars:
            self._display.remove_task(self._bars.popitem()[1].id)

    def _add_bar(self, name: str | None, size: int) -> None:
        label = "all tables" if name is None else plain(name).plain
        self._display.add_task(label, total=size, rows=0, rate=0)
        self._bars[name] = self._display.tasks[-1]
