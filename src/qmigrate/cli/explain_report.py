"""`explain` as Extended JSON, or for a person."""

import json

from qmigrate.cli.output import print_json, say
from qmigrate.plan.values import Bson
from qmigrate.runtime.client import Document


def print_commands(explained: Document, as_json: bool) -> None:
    plain = json.loads(str(Bson(explained)))
    if as_json:
        print_json({"ok": True} | plain)
        return
    say('A string such as "<id>" stands for a value that you supply.')
    _show("The phase. Write and claim only if this finds nothing, none or live", plain["phase"])
    for name, queue in plain["queues"].items():
        for step, commands in queue["commands"].items():
            for number, command in enumerate(commands, start=1):
                part = f" ({number} of {len(commands)})" if len(commands) > 1 else ""
                _show(f"Queue {name}: {step}{part}", command)
    for action in ("consume", "delete"):
        for name, steps in plain[action].items():
            for step in steps:
                _show(f"{action.title()} from {name}: {step['description']}", step["command"])
                if "indexes" in step:
                    say(f"  Index: {', '.join(step['indexes']) or 'none'}")


def _show(title: str, command: Document) -> None:
    say(f"\n{title}", "bold")
    lines = (
        f"  {json.dumps(name)}: {json.dumps(part, ensure_ascii=False)}"
        for name, part in command.items()
    )
    say("{\n" + ",\n".join(lines) + "\n}")
