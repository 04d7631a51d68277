"""Users, settings and plans for tests on MySQL."""

import re
import uuid
from contextlib import contextmanager
from pathlib import Path

from support.commands import run


@contextmanager
def server_setting(mysql, **settings):
    """For the connections that are opened inside."""
    before = {name: mysql.value(f"SELECT @@global.{name}") for name in settings}
    try:
        for name, value in settings.items():
            mysql.execute(f"SET GLOBAL {name} = %s", [value])
        yield
    finally:
        for name, value in before.items():
            mysql.execute(f"SET GLOBAL {name} = %s", [value])


@contextmanager
def user(mysql, privileges, password="", on="*"):
    """The URL of a user who has only these privileges, with the password typed as it is."""
    name = f"user_{uuid.uuid4().hex[:8]}"
    mysql.execute(f"CREATE USER {name} IDENTIFIED BY %s", [password])
    try:
        mysql.execute(f"GRANT {privileges} ON {mysql.name}.{on} TO {name}")
        yield mysql.as_user(name, password)
    finally:
        mysql.execute(f"DROP USER {name}")


def edit_plan(mysql, **columns):
    """Write the plan, with further options for these columns."""
    run("plan", mysql.url, code=None)
    path = Path("qmigrate.toml")
    text = path.read_text()
    for name, options in columns.items():
        text, count = re.subn(rf"(?m)^({name} *= \{{)", rf"\1 {options},", text, count=1)
        assert count, text
    path.write_text(text)
