"""The description of a queue, in the user's own fields. Every name here is a field's.

A time is a date, or a number since 1970 where the plan gives its column a numeric type.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta

from qmigrate.plan.values import Bson, Model

CENTURY = 100 * 365 * 86_400  # far enough, and date arithmetic cannot overflow
Seconds = Annotated[float, Meta(ge=0, le=CENTURY)]
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]


class State(Model, frozen=True, kw_only=True):
    """How a job in this state is recognised, and the assignments that enter it."""

    where: Bson | None = None  # default: the fields of `set` hold their values
    set: dict[str, bool | int | float | str] = {}
    clear: tuple[str, ...] = ()  # become NULL
    now: tuple[str, ...] = ()  # get the server's time
    worker: tuple[str, ...] = ()  # get the worker's id; for `running`
    heartbeat: tuple[str, ...] = ()  # as `now`, and again at each heartbeat; for `running`
    deadline: tuple[str, ...] = ()  # follow the end of the lease; for `running`
    error: tuple[str, ...] = ()  # get the failure's text
    compute: dict[str, Bson] = {}  # aggregation expressions, which see the assignments above
    delete: bool = False  # the job is removed instead; for `done`, `failed` and `cancelled`

    @property
    def filter(self) -> dict[str, Any]:
        """Empty where the user's fields do not tell this state from the others."""
        return dict(self.where.value if self.where else self.set)

    @property
    def assigned(self) -> tuple[str, ...]:
        return (
            *self.set, *self.clear, *self.now, *self.worker,
            *self.heartbeat, *self.deadline, *self.error, *self.compute,
        )  # fmt: skip


class SortKey(Model, frozen=True, kw_only=True):
    """One term of ORDER BY."""

    field: str
    descending: bool = False
    nulls: Literal["first", "last"] | None = None  # default: as PostgreSQL, NULL is the largest
    ranks: tuple[str | int, ...] = ()  # every value, ascending: for an enum or a CASE


class Due(Model, frozen=True, kw_only=True):
    """A job is not claimed before the time in `field`."""

    field: str
    null_is_due: bool = False


class Attempts(Model, frozen=True, kw_only=True):
    """How often a job is tried.

    `counts` says when `field` goes up: at every claim; at every failure; or, for "retries", at
    every claim but the first, which is told by the first field of `running.now` being NULL.
    With "retries" the limit too leaves out the first attempt.
    """

    field: str
    limit: Annotated[int, Meta(ge=0, le=2**31 - 1)] | str = 3  # or the field with each job's own
    counts: Literal["claims", "failures", "retries"] = "claims"


class Backoff(Model, frozen=True, kw_only=True):
    """The wait before a retry: seconds * factor ** (attempt - 1). It needs a `due` field."""

    seconds: Seconds = 1
    factor: Annotated[float, Meta(ge=1, le=1000)] = 2
    max_seconds: Seconds = 3600
    compute: Bson | None = None  # instead: an aggregation expression that gives seconds


class Timeout(Model, frozen=True, kw_only=True):
    """A running job that has no lease is reaped this long after the time in `field`."""

    field: str
    seconds: Seconds | str  # or the field with each job's own: seconds, or an interval
    leased_too: bool = False  # a limit on every run, which heartbeats do not extend


class Group(Model, frozen=True, kw_only=True):
    """Jobs with equal `fields` have one owner at a time."""

    fields: Annotated[tuple[str, ...], Meta(min_length=1)]
    limit: Count = 1  # owners at a time
    strict: bool = False  # an earlier job holds the rest back even if not due, or on another route
    null_is_key: bool = False  # by default a job with a NULL among its fields is in no group
    when: Bson | None = None  # an aggregation expression: other jobs are in no group


class Paused(Model, frozen=True, kw_only=True):
    """A job waits while its `field` equals the `key` of a document that matches `where`."""

    field: str
    collection: str
    key: str = "_id"
    where: Bson


class Queue(Model, frozen=True, kw_only=True):
    """How the documents of one collection are claimed, completed and failed."""

    collection: str
    order: tuple[str | SortKey, ...] = ()  # a bare name is ascending; _id breaks ties
    due: str | Due | None = None
    route: tuple[str, ...] = ()  # fields by which a worker may choose its jobs
    group: Group | None = None
    paused: Paused | None = None
    attempts: Attempts | None = None  # without it `fail` is final, and an expired lease never is
    backoff: Backoff = Backoff()
    lease_seconds: Annotated[float, Meta(ge=0.1, le=CENTURY)] = 60
    timeout: Timeout | None = None
    epoch: Literal["seconds", "milliseconds"] = "seconds"  # the unit of numeric times
    assumed: tuple[str, ...] = ()  # the parts that `plan` guessed; only its report reads this

    ready: State
    running: State = State()
    done: State
    retry: State | None = None  # entered instead of `ready` after a failure; ready.where covers it
    failed: State | None = None  # without it a job is retried for ever
    cancelled: State | None = None  # default: `failed`

    @property
    def sort_keys(self) -> tuple[SortKey, ...]:
        return tuple(SortKey(field=key) if isinstance(key, str) else key for key in self.order)

    @property
    def due_time(self) -> Due | None:
        return Due(field=self.due) if isinstance(self.due, str) else self.due

    @property
    def states(self) -> dict[str, State]:
        names = ("ready", "running", "done", "retry", "failed", "cancelled")
        return {name: state for name in names if (state := getattr(self, name)) is not None}


def tested_fields(condition: Any) -> set[str]:
    """The top-level fields that a filter reads."""
    if isinstance(condition, list):
        return set().union(*map(tested_fields, condition))
    if isinstance(condition, str):  # inside $expr
        is_path = condition.startswith("$") and not condition.startswith("$$")
        return {condition[1:].partition(".")[0]} if is_path else set()
    if not isinstance(condition, dict):
        return set()
    return set().union(
        *(
            tested_fields(test) if name.startswith("$") else {name.partition(".")[0]}
            for name, test in condition.items()
        )
    )
