"""Reading a file of SQL as it stands in an application: with its driver's placeholders."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import sqlglot
from sqlglot import exp
from sqlglot.errors import ParseError, SqlglotError

from qmigrate.errors import UsageError

MAX_BYTES = 100_000

# Quoted text and comments come first, so that nothing inside them is touched.
_LEXEMES = re.compile(
    r"""
    (?P<quoted> '[^']*' | "[^"]*" | `[^`]*` | \$\$.*?\$\$ | :: )
  | (?P<comment> --[^\n]* | /\*.*?\*/ | (?<!\S)\#(?![>{-])[^\n]* )
  | (?P<into> \bINTO\s+(?:STRICT\s+)?@\w+(?:\s*,\s*@\w+)* )
  | (?P<placeholder> \$\d+ | %[sd]\b | %\(\w+\)s | \?(?![|&]|\s*')\d* | [:@$][A-Za-z_]\w*
      | [$\#]?\{[^{}\n]*\} | sqlc\.n?arg\([^()]*\) | \.\.\. )
  | (?P<end> ; )
  | (?P<space> [^\S\n] )
    """,
    re.VERBOSE | re.DOTALL | re.IGNORECASE,
)
# These stand around a claim without being part of it.
_SURROUNDINGS = re.compile(
    r"(BEGIN|START|COMMIT|END|ROLLBACK|SET|USE|LISTEN|NOTIFY|INSERT|SELECT\s+pg_notify"
    r"|CREATE\s+(UNIQUE\s+)?(TABLE|INDEX|TYPE))\b|\Z",
    re.IGNORECASE,
)


class CannotCarry(Exception):
    """A clause of the claim has no counterpart in a queue's description."""

    def __init__(self, clause: exp.Expr, reason: str) -> None:
        self.clause, self.reason = clause, reason


@dataclass(frozen=True)
class ClaimFile:
    name: str
    text: str


@dataclass(frozen=True)
class Statement:
    place: str  # the file and line
    tree: exp.Select | exp.Update | exp.Delete
    dialect: str

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turn a CannotCarry into a message that names this statement and the clause."""
        try:
            yield
        except CannotCarry as error:
            sql = error.clause.sql(self.dialect, unsupported_level=sqlglot.ErrorLevel.IGNORE)
            shown = re.sub(r"%\(value\)s|:value", "?", sql.strip())[:200]
            raise UsageError(f"{self.place}: cannot carry `{shown}`: {error.reason}") from None
        except RecursionError:
            raise UsageError(f"{self.place}: the SQL nests too deeply.") from None


def read_claim_file(path: Path) -> ClaimFile:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise UsageError(f"{path} is over {MAX_BYTES:,} bytes. Give only the queue's SQL.")
        return ClaimFile(str(path), content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Check --claim-sql.") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def statements(file: ClaimFile, dialect: str) -> list[Statement]:
    found, line = [], 1
    if "\0" in file.text:
        raise UsageError(f"{file.name} is not UTF-8 text. Save it as UTF-8.")
    for text in _LEXEMES.sub(_plain, "\n".join(file.text.splitlines())).split("\0"):
        start = line + text[: len(text) - len(text.lstrip())].count("\n")
        if not _SURROUNDINGS.match(text.strip()):
            found.append(_parse(text.strip(), file.name, start, dialect))
        line += text.count("\n")
    if not found:
        raise UsageError(f"{file.name} holds no claim. Put the workers' SELECT or UPDATE in it.")
    return found


def _plain(match: re.Match[str]) -> str:
    """Lines keep their numbers, and NUL ends a statement."""
    if match.lastgroup == "quoted":
        return match[0]
    marks = {"placeholder": " :value ", "end": "\0"}
    return marks.get(match.lastgroup or "", " ") + "\n" * match[0].count("\n")


def _parse(text: str, name: str, line: int, dialect: str) -> Statement:
    place = f"{name}, line {line}"
    if not re.match(r"(?i)[(\s]*(WITH|SELECT|UPDATE|DELETE)\b", text):
        raise UsageError(
            f"{place}: expected a SELECT, UPDATE or DELETE, not {text.split()[0][:30]!r}. "
            "Give the statements themselves, without the function or the code around them."
        )
    try:
        tree = sqlglot.parse_one(text, dialect=dialect).unnest()
    except ParseError as error:
        first = error.errors[0] if error.errors else {}
        raise UsageError(
            f"{name}, line {line + (first.get('line') or 1) - 1}: this is not {dialect} SQL near "
            f"{first.get('highlight') or text[:30]!r}. Correct it, and end each statement with ;"
        ) from None
    except (SqlglotError, RecursionError):
        raise UsageError(f"{place}: a quote is left open, or the SQL nests too deeply.") from None
    if not isinstance(tree, exp.Select | exp.Update | exp.Delete):
        raise UsageError(f"{place}: cannot carry {tree.key.upper()}. A claim reads one table once.")
    return Statement(place, tree, dialect)
