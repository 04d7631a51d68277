import subprocess
import sys
from pathlib import Path

import psutil

from support.commands import wait_until

OWNER = """
import time
from qmigrate.sandbox.postgres import Postgres
with Postgres() as server:
    print(server.pid, server.directory, flush=True)
    time.sleep(600)
"""


def test_the_servers_are_real(source, target):
    assert source.value("SHOW wal_level") == "logical"
    assert "setName" in target.command("hello")


def test_a_server_goes_when_its_owner_is_killed():
    with subprocess.Popen([sys.executable, "-c", OWNER], stdout=subprocess.PIPE) as owner:
        pid, directory = owner.stdout.readline().decode().split()
        server = psutil.Process(int(pid))
        listening = {each.laddr.ip for each in server.net_connections() if each.status == "LISTEN"}
        owner.kill()
    assert listening == {"127.0.0.1"}
    wait_until(lambda: not Path(directory).exists())
    assert not server.is_running() or server.status() == psutil.STATUS_ZOMBIE
