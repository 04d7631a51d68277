"""URLs as people type them, and servers and users that will not do."""

import socket
import sys
import threading
from contextlib import contextmanager
from urllib.parse import quote

import pytest

from qmigrate.sandbox.process import HOST, free_port
from qmigrate.source.mysql.connection import Connection
from qmigrate.source.mysql.url import address_of
from support.commands import run
from support.mysql import server_setting, user


@pytest.fixture
def items(mysql):
    mysql.execute("CREATE TABLE items (id int PRIMARY KEY, n int); INSERT INTO items VALUES (1, 2)")
    return mysql


@pytest.mark.parametrize("password", ["p@ss/w?rd#:[1]", "пароль é", "100%"])
def test_a_password_works_typed_or_escaped_and_is_never_shown(items, password):
    with user(items, "SELECT", password) as url:
        run("plan", url)
        run("plan", url.replace(password, quote(password, safe="")))
        wrong = run("plan", url.replace(password, password + "x"), "--json", code=4)
        malformed = run("plan", url.replace(f"/{items.name}", "x:y"), "--json", code=2)
    assert "denied" in wrong.output
    assert password not in wrong.output + malformed.output


@pytest.mark.parametrize(
    ("scheme", "query", "encrypted"),
    [
        ("mysql+pymysql", "charset=utf8mb4", True),
        ("mysql2", "ssl-mode=DISABLED&encoding=utf8", False),
        ("jdbc:mysql", "useSSL=false&serverTimezone=UTC", False),
        ("MySQL", "sslaccept=accept_invalid_certs&connection_limit=5", True),
        ("mysql", "sslmode=require", True),
    ],
)
def test_other_clients_urls_work(items, scheme, query, encrypted):
    url = f"{scheme}://{items.url.partition('://')[2]}?{query}"
    run("plan", url)
    connection = Connection(address_of(url))
    ((_, cipher),) = connection.rows("SHOW SESSION STATUS LIKE 'Ssl_cipher'")
    connection.close()
    assert bool(cipher) == encrypted


@pytest.mark.parametrize(
    ("ending", "code", "message"),
    [
        ("", 2, "names no database"),
        ("/?ssl-mode=REQUIRED", 2, "names no database"),
        ("/nowhere", 4, "Unknown database 'nowhere'"),
        ("/{}?ssl-mode=VERIFY_IDENTITY", 4, "certificate verify failed"),
        ("/{}?ssl_verify_cert=true", 4, "certificate verify failed"),
        ("/{}?ssl-mode=sometimes", 2, "VERIFY_CA"),
        ("/{}?ssl-ca=absent.pem", 2, "absent.pem"),
        ("/{}?ssl-mod=REQUIRED", 2, "unknown option"),
        ("/{}?connect_timeout=soon", 2, "seconds"),
    ],
)
def test_a_wrong_url_names_its_fault(items, ending, code, message):
    url = items.url.removesuffix(f"/{items.name}") + ending.format(items.name)
    assert message in run("plan", url, code=code).stderr


@contextmanager
def listener(greeting):
    with socket.create_server((HOST, 0)) as server:

        def answer():
            with server.accept()[0] as connection:
                connection.sendall(greeting)
                connection.recv(1000)

        threading.Thread(target=answer, daemon=True).start()
        yield f"mysql://someone@{HOST}:{server.getsockname()[1]}/app?connect_timeout=1"


@pytest.mark.parametrize("greeting", [b"", b"SSH-2.0-something\r\n", b"\x03\0\0\0abc"])
def test_a_port_where_no_mysql_answers(greeting):
    with listener(greeting) as url:
        assert "No MySQL answered" in run("plan", url, code=4).stderr


def test_a_closed_port():
    assert "cannot be reached" in run("plan", f"mysql://a@{HOST}:{free_port()}/b", code=4).stderr


@pytest.mark.parametrize(
    ("version", "named"), [("5.5.5-10.11.6-MariaDB", "MariaDB"), ("5.7.44-log", "MySQL 5.7.44")]
)
def test_other_servers_are_refused_by_name(items, monkeypatch, version, named):
    monkeypatch.setattr("pymysql.Connection.get_server_info", lambda _: version)
    assert named in run("plan", items.url, code=2).stderr


def test_without_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymysql", None)
    url = f"mysql://a@{HOST}:{free_port()}/b"
    assert "qmigrate[mysql]" in run("plan", url, code=2).stderr


@pytest.mark.parametrize(
    ("command", "option", "instead"),
    [
        ("copy", "--follow", "qmigrate cutover"),
        ("rollback", "--write-back", "qmigrate compare"),
        ("compare", "--deep", "qmigrate compare"),
    ],
)
def test_unsupported_options_name_the_alternative(items, target_url, command, option, instead):
    message = " ".join(run(command, items.url, target_url, option, code=2).stderr.split())
    assert f"{option} is not supported for MySQL" in message and instead in message


def test_a_user_from_whom_tables_or_columns_are_hidden_is_refused(items):
    with user(items, "SELECT", on="items") as url:
        assert "GRANT SELECT" in run("plan", url, code=4).stderr
        assert "hidden:triggers" in run("plan", url, "--table", "items").output
    with user(items, "SELECT (id)", on="items") as url:
        assert "items" in run("plan", url, "--table", "items", code=4).stderr


def test_the_servers_own_settings_change_nothing(items, target, target_url):
    items.execute(r"""
        CREATE TABLE `odd ``"%s.é` (`a``b %s` char(3) PRIMARY KEY, e enum('\\''') DEFAULT '\\''');
        INSERT INTO `odd ``"%s.é` (`a``b %s`) VALUES ('x'), ('y')
    """)
    modes = "ANSI,NO_BACKSLASH_ESCAPES,PAD_CHAR_TO_FULL_LENGTH,TRADITIONAL"
    with server_setting(items, sql_mode=modes, sql_select_limit=1, autocommit=0):
        run("copy", items.url, target_url)
    (name,) = target.list_collection_names(filter={"name": {"$regex": "^odd"}})
    assert list(target[name].find()) == [{"_id": key, "e": "\\'"} for key in "xy"]
