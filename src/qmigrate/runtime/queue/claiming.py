"""Claiming jobs.

A job is handed out only after a majority has acknowledged the write that stamped it. After any
other answer the claim may or may not have happened: its token is then in doubt, and whatever it
holds is handed back unrun.
"""

import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import count, groupby
from typing import Any

from pymongo import errors

from qmigrate.plan.model import LEASE
from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.commands import Claimant, Commands
from qmigrate.runtime.queue.job import identity
from qmigrate.runtime.queue.obstacles import Obstacles
from qmigrate.runtime.queue.server import DUPLICATE, INVALID, TIMED_OUT, Server, is_refusal
from qmigrate.runtime.queue.settling import Settler
from qmigrate.runtime.queue.spread import Spread
from qmigrate.runtime.queue.terms import all_of

_BRIEF_PATIENCE_MS = 250
_ONE_BY_ONE_SECONDS = 0.25
_OWNER = f"{LEASE}.group"
LARGEST_BATCH = 1000


@dataclass
class Search:
    """One call's claim. What it passes over is forgotten afterwards, so that order is kept."""

    claimant: Claimant
    claimable: Document
    wanted: int
    starting: int | None = None  # how many start at once, if the rest is fetched ahead
    meanwhile: Callable[[], None] = lambda: None  # between pages, since a walk can be long
    won: list[Document] = field(default_factory=list)
    began: float = 0  # no lease that was won starts earlier
    duplicates: list[Document] = field(default_factory=list)
    closed_groups: dict[Any, Sequence[Any]] = field(default_factory=dict)
    filled_slots: dict[Any, set[int]] = field(default_factory=dict)
    met_lock: bool = False

    def note_write(self) -> None:
        if not self.won:
            self.began = time.monotonic()


class Claimer:
    def __init__(
        self,
        commands: Commands,
        server: Server,
        obstacles: Obstacles,
        settler: Settler,
        recheck_phase: Callable[[], None],
    ) -> None:
        self._commands = commands
        self._filters = commands.filters
        self._group = commands.queue.group
        self._server = server
        self._obstacles = obstacles
        self._settler = settler
        self._recheck_phase = recheck_phase
        self._spread = Spread()
        self._doubtful: deque[str] = deque(maxlen=1000)  # older ones are left to the reaper

    def claim(self, search: Search) -> list[Document]:
        self.resolve_doubts()
        try:
            if not (search.wanted == 1 and self._claim_head(search)):
                self._walk(search)
        except Exception:
            if not search.won:  # otherwise the caller gets its jobs, and the error next time
                raise
        return search.won

    def claim_rest_of_group(self, search: Search, limit: int) -> list[Document]:
        """Add the jobs that share a key with the one won. Its slot keeps rivals out meanwhile."""
        (leader,) = search.won
        lease = leader[LEASE]
        if "group" not in lease or limit == 1:
            return search.won
        assert self._group
        token, key = lease["token"], lease["group"]["key"]
        search.closed_groups.clear()
        members = all_of(self._open(search), self._filters.in_group(key))
        try:
            keys = self._ids(self._commands.candidates(members, limit - 1))
            if self._group.strict:  # stop short of the first job that must wait
                waiting = all_of(self._filters.waiting, self._filters.in_group(key))
                line = self._ids(self._commands.candidates(waiting, limit - 1))
                pairs = enumerate(zip(keys, line, strict=False))
                keys = keys[: next((at for at, (a, b) in pairs if a != b), len(line))]
            if keys:
                batch = self._commands.claim_batch(search.claimant, token, members, keys)
                try:
                    self._server.write(batch)
                except errors.OperationFailure as error:
                    if not _blames_job(error):
                        raise
                    # Only the first is kept, so the job at fault is passed over when it leads.
                    self._settler.each(self._settler.release, token, keys)
            won = self._read_back(token, [leader["_id"], *keys])
        except BaseException:
            self._doubtful.append(token)
            raise
        if won and won[0]["_id"] == leader["_id"]:
            return won
        self._hand_back(token)  # the first job was reaped, so a rival may own the group
        return []

    def resolve_doubts(self) -> None:
        while self._doubtful:
            try:
                token = self._doubtful.popleft()
            except IndexError:  # another thread took it
                return
            self._hand_back(token)

    def _claim_head(self, search: Search) -> bool:
        """One command. False where that cannot decide, and the candidates must be walked."""
        if not self._commands.claims_directly:
            return False
        token = new_token()
        try:
            for command in self._commands.claim(search.claimant, token, self._open(search)):
                if job := self._take(search, command, token):
                    search.won.append(job)
                    break
        except errors.OperationFailure as error:
            if not _blames_job(error):
                raise
            return False
        return True

    def _walk(self, search: Search) -> None:
        """A lost race is no reason to stop: only an empty list of candidates is."""
        if self._group:
            self._note_owners(search)
        may_spread = search.wanted > 1 or search.starting is not None
        stride = min(search.wanted, LARGEST_BATCH)
        while (size := min(stride, search.wanted - len(search.won))) > 0:
            position = self._spread.next_batch() if may_spread else 0
            command = self._commands.candidates(self._open(search), size, position * stride)
            page = self._server.read(command)
            if not page:
                if not position:
                    return
                self._spread.overshot(position)
                continue
            taken = _safe_to_fetch(page, search.starting)
            if position:  # a group's earlier jobs may be among those passed over
                taken = [job for job in taken if "group" not in job]
            won = self._claim_page(search, taken)
            emptied = not position and won == len(page) < size
            if emptied or (won and search.starting is not None):
                return
            self._recheck_phase()
            search.meanwhile()

    def _claim_page(self, search: Search, page: list[Document]) -> int:
        before = len(search.won)
        for (grouped, last), run in groupby(page, lambda job: ("group" in job, job.get("last"))):
            if grouped:
                for candidate in run:
                    self._claim_in_group(search, candidate)
            elif not self._claim_run(search, [job["_id"] for job in run], bool(last)):
                break
        return len(search.won) - before

    def _claim_run(self, search: Search, keys: list[Any], last: bool) -> bool:
        """False if it stopped at a job that cannot be claimed, so that the page is out of date."""
        claimable = all_of(self._guard(search, last), self._filters.ungrouped())
        if len(keys) > 1 and not search.met_lock and self._claim_batch(search, claimable, keys):
            return True
        ends = time.monotonic() + _ONE_BY_ONE_SECONDS
        for key in keys:
            known = len(search.duplicates)
            if job := self._claim_one(search, claimable, key):
                search.won.append(job)
            if len(search.duplicates) > known or time.monotonic() > ends:
                return False
        return True

    def _claim_batch(self, search: Search, claimable: Document, keys: list[Any]) -> bool:
        """False, with nothing claimed, if one of the jobs is refused or locked."""
        token = new_token()
        command = self._commands.claim_batch(search.claimant, token, claimable, keys)
        search.note_write()
        try:
            won = self._read_back(token, keys) if self._server.write(command) else []
        except BaseException as error:
            # The server went by _id, so what it stamped before it stopped may be out of turn.
            self._doubt(token, error)
            if not _blames_job(error):
                raise
            return False
        search.won += won
        self._spread.record(len(keys), len(won))
        return True

    def _claim_in_group(self, search: Search, candidate: Document) -> None:
        """The unique index settles a race for a slot; the checks after it see every other owner."""
        assert self._group
        key, name = candidate["group"], identity(candidate["group"])
        if name in search.closed_groups:
            return
        filled = search.filled_slots.setdefault(name, set())
        slot = next(slot for slot in count() if slot not in filled)
        filled.add(slot)
        if len(filled) >= self._group.limit:
            search.closed_groups[name] = key
        if self._group.strict and not self._is_head(key, candidate["_id"], None):
            search.closed_groups[name] = key
            return
        claimable = all_of(self._guard(search, candidate.get("last")), self._filters.in_group(key))
        try:
            job = self._claim_one(search, claimable, candidate["_id"], slot)
        except errors.DuplicateKeyError:
            return  # a rival has the slot
        if not job:
            self._reopen(search, key)
            return
        token = job[LEASE]["token"]
        try:
            owners = self._server.read(self._commands.group_owners(key))
            alone = sum(len(group["owners"]) for group in owners) <= self._group.limit
            # An earlier job may have come back for a retry since the first look.
            fair = alone and (not self._group.strict or self._is_head(key, job["_id"], token))
        except BaseException:
            self._doubtful.append(token)
            raise
        if fair:
            search.won.append(job)
        else:
            search.closed_groups[name] = key
            self._hand_back(token)

    def _reopen(self, search: Search, key: Sequence[Any]) -> None:
        """The claim missed. Unless a rival has filled the group, its next job gets a turn."""
        search.closed_groups.pop(identity(key), None)
        search.filled_slots.pop(identity(key), None)
        self._note_owners(search, key)

    def _note_owners(self, search: Search, key: Sequence[Any] | None = None) -> None:
        assert self._group
        for group in self._server.read(self._commands.group_owners(key)):
            name = identity(group["_id"]["key"])
            search.filled_slots[name] = set(group["slots"])
            if len(group["owners"]) >= self._group.limit:
                search.closed_groups[name] = group["_id"]["key"]

    def _is_head(self, key: Sequence[Any], job: Any, token: str | None) -> bool:
        return self._ids(self._commands.group_head(key, token)) == [job]

    def _claim_one(
        self, search: Search, claimable: Document, key: Any, slot: int = 0
    ) -> Document | None:
        token = new_token()
        command = self._commands.claim_one(search.claimant, token, claimable, key, slot)
        if search.met_lock:
            command["maxTimeMS"] = _BRIEF_PATIENCE_MS
        try:
            return self._take(search, command, token)
        except errors.OperationFailure as error:
            if not _blames_job(error) or _OWNER in (error.details or {}).get("keyPattern", ()):
                raise
            if error.code == DUPLICATE:
                search.duplicates.append(self._obstacles.duplicates_of(key, error))
                return None
            if error.code == INVALID:
                self._recheck_phase()  # rollback shuts writers out with a validator
            self._obstacles.set_aside(key, error)
            return None

    def _take(self, search: Search, command: Document, token: str) -> Document | None:
        search.note_write()
        try:
            return self._server.take(command)
        except BaseException as error:
            if not is_refusal(error):
                search.met_lock = _blames_job(error)
                self._doubt(token, error)
            raise

    def _doubt(self, token: str, error: BaseException) -> None:
        if _blames_job(error):
            self._hand_back(token)
        else:
            self._doubtful.append(token)

    def _hand_back(self, token: str) -> None:
        try:
            self._settler.release_all(self._filters.held(token))
        except BaseException:
            self._doubtful.append(token)
            raise

    def _open(self, search: Search) -> Document:
        return all_of(
            search.claimable,
            self._obstacles.filter(),
            self._filters.outside_groups(search.closed_groups.values()),
            {"$nor": search.duplicates} if search.duplicates else {},
        )

    def _guard(self, search: Search, last: bool | None) -> Document:
        """A candidate may have used up an attempt since it was read."""
        if search.starting is None or last:
            return search.claimable
        return all_of(search.claimable, self._filters.spare_attempts(running=False))

    def _read_back(self, token: str, keys: list[Any]) -> list[Document]:
        return _in_order(self._server.read(self._commands.read_back(token, keys)), keys)

    def _ids(self, command: Document) -> list[Any]:
        return [job["_id"] for job in self._server.read(command)]


def new_token() -> str:
    return secrets.token_hex(12)


def _blames_job(error: BaseException) -> bool:
    """Refused, or held by an open transaction until the claim's patience ran out."""
    return is_refusal(error) or (
        isinstance(error, errors.OperationFailure)
        and not isinstance(error, errors.WriteConcernError)
        and error.code == TIMED_OUT
    )


def _safe_to_fetch(page: list[Document], starting: int | None) -> list[Document]:
    """Where a fetch ahead must end.

    A crash fails a job on its last attempt, so none waits, and none has others run after it. And a
    group's second job could start as soon as its first ends, so nothing may overtake it.
    """
    if starting is None:
        return page
    groups = set()
    for position, job in enumerate(page):
        group = identity(job["group"]) if "group" in job else None
        if job.get("last") or (group and group in groups):
            return page[: max(starting, position)]
        groups.add(group)
    return page


def _in_order(jobs: list[Document], keys: list[Any]) -> list[Document]:
    found = {identity(job["_id"]): job for job in jobs}
    return [found[name] for name in map(identity, keys) if name in found]
