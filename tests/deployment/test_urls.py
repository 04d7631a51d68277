"""What people type as an address. Every host here is a loopback port of the test's own."""

import socket
import threading
from contextlib import suppress
from pathlib import Path
from urllib.parse import urlsplit

import dns.message
import dns.rcode
import dns.resolver
import dns.rrset
import pytest
from psycopg.conninfo import conninfo_to_dict

from qmigrate.runtime.url import strict_url
from qmigrate.sandbox.process import HOST
from qmigrate.source.postgres.url import conninfo_of
from support.commands import finish, run, start
from support.proxy import Proxy


@pytest.fixture
def items(source):
    source.execute("CREATE TABLE items (id int PRIMARY KEY)")
    return source


@pytest.fixture
def closed():
    """A port that refuses connections."""
    with socket.socket() as holder:
        holder.bind((HOST, 0))
        yield f"{HOST}:{holder.getsockname()[1]}"


@pytest.fixture
def silent():
    """A port that takes connections, and never answers."""
    with socket.create_server((HOST, 0)) as listener:
        yield f"{HOST}:{listener.getsockname()[1]}"


def test_each_form_of_source_works(items, closed, monkeypatch):
    given = {"password": "a://b"} | conninfo_to_dict(items.url)
    rest = items.url.partition("://")[2]
    host = f"{given['host']}:{given['port']}"
    for url in [
        f"postgres://{rest}",
        f"POSTGRESQL://{rest}",
        f"postgresql+psycopg2://{rest}",
        f"postgresql+asyncpg://{rest}?ssl=disable&prepared_statement_cache_size=0",
        f"postgresql://{rest}?schema=public&connection_limit=5&socket_timeout=3",
        f"postgresql://{rest}?options=-c%20statement_timeout%3D500&application_name=me@work",
        f"postgresql://{rest.replace(host, f'{closed},{host}')}",
        f"jdbc:postgresql://{host}/{given['dbname']}?user={given['user']}"
        f"&password={given['password']}&ApplicationName=x&currentSchema=public",
        f' "postgresql://{rest}"\r\n',
        " ".join(f"{name}={value}" for name, value in given.items()),
    ]:
        assert "items" in run("plan", url, "--no-rows", "--json").stdout, url
    Path("services").write_text("[app]\n" + "".join(f"{k}={v}\n" for k, v in given.items()))
    monkeypatch.setenv("PGSERVICEFILE", "services")
    assert "items" in run("plan", "service=app", "--json").stdout
    for name, value in given.items():
        monkeypatch.setenv("PGDATABASE" if name == "dbname" else f"PG{name.upper()}", value)
    assert "items" in run("plan", "postgresql://", "--json").stdout


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        (
            "postgres://me@corp:p@ss@[::1]:5/d",
            {"user": "me@corp", "password": "p@ss", "host": "::1"},
        ),
        ("postgres://h/d?user=me@corp&ssl=true", {"user": "me@corp", "sslmode": "require"}),
        ("postgres://u:a%2Fb+c@h/my%20d", {"password": "a/b+c", "dbname": "my d"}),
        ("postgres:///d?host=/run/postgresql", {"host": "/run/postgresql", "dbname": "d"}),
        ("postgres://%2Frun%2Fpostgresql/d", {"host": "/run/postgresql"}),
    ],
)
def test_how_a_source_is_read(url, expected):
    assert conninfo_to_dict(conninfo_of(url)).items() >= expected.items()


def test_how_a_target_is_read():
    typed = "'MongoDB+SRV://me:p@ss/+@c.example.test/app?w=majority&useNewUrlParser=true&'"
    assert strict_url(typed) == "mongodb+srv://me:p%40ss%2F%2B@c.example.test/app?w=majority"


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("mongodb://u:hunter2@{closed}/app", "SQL source first"),
        ("sqlite:///app.db", "postgresql:// or mysql://"),
        ("u:hunter2@{closed}/app", "malformed"),
        ("postgresql://u:hunter2/app", "malformed"),
        ("postgresql://u:hunter2@{closed}/my@app", "percent-encode"),
        ("postgresql://u:hunter2@127.0.0.1:99999/app", "malformed"),
        ("postgresql://u:hunter2\udcff@{closed}/app", "malformed"),
        ("postgresql://u:hunter2@{closed}/app?sslmod=require", 'mean "sslmode"'),
        ("postgresql://u:hunter2@{closed}/app?sslmode=yes", "invalid sslmode"),
        ("postgresql://u:hunter2@{closed}/app?connect_timeout=soon", "connect_timeout"),
        ("host=127.0.0.1 password=a hunter2", "malformed"),
    ],
)
def test_a_mistake_in_the_source(closed, url, named):
    result = run("plan", url.format(closed=closed), "--json", code=2)
    assert named in result.json["error"]
    assert "hunter2" not in result.output


@pytest.mark.parametrize(
    ("url", "named"),
    [
        ("postgresql://u:hunter2@{silent}/app", "SQL source comes first"),
        ("{silent}/app", "mongodb://"),
        ("mongodb://u:hunter2@{silent}", "names no database"),
        ("mongodb://u:hunter2@{silent}/?tls=true", "names no database"),
        ("mongodb://u:hunter2@{silent}/admin", "server's own database"),
        ("mongodb://u:hunter2@{silent}/app.jobs", "database's name"),
        ("mongodb://u:hunter2/app", "malformed"),
        ("mongodb+srv://u:hunter2@{silent}/app", "no port"),
        ("mongodb://u:hunter2@{silent}/app?tls=ture", '"tls" in the MongoDB URL has a value'),
        ("mongodb://u:hunter2@{silent}/app?authSourc=admin", 'mean "authsource"'),
        ("mongodb://u:hunter2@{silent}/app?tlsCAFile=absent.pem", "cannot be read"),
        ("mongodb://u:hunter2@{silent}/app?tlsCAFile={file}", "must be PEM"),
        ("mongodb://u:hunter2@{silent}/app?tls=true&ssl=false", "contradict"),
    ],
)
def test_a_mistake_in_the_target_is_found_before_the_source_is_asked(silent, url, named):
    url = url.format(silent=silent, file=__file__)
    result = run("copy", f"postgresql://{silent}/app", url, "--json", code=2)
    assert named in result.json["error"]
    assert "hunter2" not in result.output


def test_names_that_the_source_does_not_have(items, new_source, target, target_url):
    assert "Name the database" in run("plan", f"{items.url}x", code=4).stderr
    assert 'mean "items"' in run("plan", items.url, "--table", "itmes", code=2).stderr
    assert "no tables" in run("copy", new_source().url, target_url, code=2).stderr
    assert not target["_qmigrate"].find_one()


def test_a_target_with_the_sources_port(items):
    postgres = urlsplit(items.url).netloc.rpartition("@")[2]
    url = f"mongodb://{postgres}/app?serverSelectionTimeoutMS=300"
    assert "port" in run("status", url, code=4).stderr


def test_an_applications_weaker_options_have_no_effect(items, target, target_url):
    items.execute("INSERT INTO items VALUES (1)")
    url = f"{target_url}{'&' if '?' in target_url else '?'}w=0&readPreference=secondary"
    run("copy", items.url, url)
    run("verify", url)
    assert target["items"].find_one() == {"_id": 1}


def test_options_that_do_not_fit_the_server(target_url):
    address = target_url.partition("?")[0]
    url = f"{address}?replicaSet=other&serverSelectionTimeoutMS=300"
    assert "Check replicaSet" in run("status", url, code=4).stderr
    with Proxy(f"{address}?socketTimeoutMS=20", delay=0.1) as slow:
        assert "socketTimeoutMS" in run("status", slow.url, code=4).stderr


def test_a_dead_host_is_given_up(closed, silent):
    waiting = [
        start(command, f"{scheme}://u:hunter2@{address}/app")
        for command, scheme in (("plan", "postgresql"), ("status", "mongodb"))
        for address in (closed, silent)
    ]
    for process in waiting:
        process.wait(25)  # the drivers' own limits are 30 s and more
        said = finish(process, code=4).stderr
        assert "cannot be reached" in said and said.count("\n") == 1
        assert "hunter2" not in said


@pytest.fixture
def srv(mongo_server, monkeypatch):
    """A resolver on loopback that knows one cluster, and ignores questions about `mute`."""
    server = urlsplit(mongo_server)
    record = f"0 0 {server.port} member.example.test."
    addresses = socket.getaddrinfo

    def own_addresses(host, *arguments, **options):
        assert host in ("member.example.test", server.hostname)
        return addresses(server.hostname, *arguments, **options)

    def answer():
        with suppress(OSError, dns.exception.DNSException):
            while True:
                wire, asker = listener.recvfrom(512)
                reply = dns.message.make_response(dns.message.from_wire(wire))
                name = str(reply.question[0].name)
                if name == "_mongodb._tcp.cluster.example.test.":
                    reply.answer.append(dns.rrset.from_text(name, 60, "IN", "SRV", record))
                elif name != "cluster.example.test.":
                    reply.set_rcode(dns.rcode.NXDOMAIN)
                if "mute" not in name:
                    listener.sendto(reply.to_wire(), asker)

    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind((HOST, 0))
        resolver = dns.resolver.Resolver(configure=False)
        resolver.port, resolver.nameservers = listener.getsockname()[1], [HOST]
        resolver.domain = dns.name.root
        monkeypatch.setattr(dns.resolver, "default_resolver", resolver)
        monkeypatch.setattr(socket, "getaddrinfo", own_addresses)
        threading.Thread(target=answer, daemon=True).start()
        yield


def test_an_srv_url(items, target, srv, monkeypatch):
    run("copy", items.url, f"mongodb+srv://cluster.example.test/{target.name}?tls=false")
    assert "items" in target.list_collection_names()
    monkeypatch.setattr("qmigrate.runtime.client._CONNECT_SECONDS", 0.2)
    for name in ("mistyped", "mute"):
        url = f"mongodb+srv://u:hunter2@{name}.example.test/app"
        said = run("status", url, code=4).stderr
        assert "host name" in said and "hunter2" not in said
