"""Seeded moves on a three-member replica set, each with a fault at every stage."""

import argparse
import faulthandler
import logging
import sys
import tempfile
import traceback
from collections import Counter
from contextlib import chdir, nullcontext

from qmigrate.sandbox.postgres import Postgres
from support.story import CHOICES, MENDED, RODE_OUT, faults_for, tell
from support.trio import Trio
from support.tripwire import WEAKENINGS, weakened

_HANG_SECONDS = 600  # for one seed


def main(arguments):
    parser = argparse.ArgumentParser(prog="faults", description=__doc__)
    parser.add_argument("--seeds", default="0:40", metavar="FROM:TO", help="TO is left out")
    parser.add_argument("--weaken", choices=WEAKENINGS, help="then some seeds must fail")
    options = parser.parse_args(arguments)
    logging.getLogger("qmigrate").setLevel(logging.ERROR)  # the workers' waiting is no news
    counts, failed = Counter(), []
    with (
        weakened(options.weaken) if options.weaken else nullcontext(),
        tempfile.TemporaryDirectory() as folder,
        chdir(folder),  # away from any ./qmigrate.toml
        Postgres(fsync="off") as postgres,
        Trio() as trio,
    ):
        for seed in range(*map(int, options.seeds.split(":"))):
            print(f"-- seed {seed}", flush=True)
            faulthandler.dump_traceback_later(_HANG_SECONDS, exit=True)
            try:
                counts += tell(postgres, trio, seed, faults_for(seed))
            except Exception:
                traceback.print_exc(file=sys.stdout)
                failed.append(seed)
        faulthandler.cancel_dump_traceback_later()
    _report(counts)
    if failed:
        sys.exit(f"Failed seeds: {', '.join(map(str, failed))}")


def _report(counts):
    print(f"\nEach cell: {RODE_OUT} + {MENDED}\n| Fault | {' | '.join(CHOICES)} |")
    for fault in dict.fromkeys(fault for faults in CHOICES.values() for fault in faults):
        cells = [
            f"{counts[stage, fault, RODE_OUT]} + {counts[stage, fault, MENDED]}" * (fault in faults)
            for stage, faults in CHOICES.items()
        ]
        print(f"| {fault} | {' | '.join(cells)} |")
    print(f"{counts.total()} faults")
