"""Random schemas full of references, and random writes to them, in SQL that MySQL also reads."""

from dataclasses import dataclass, field

KEYS = {"serial": ["id"], "plain": ["id"], "composite": ["a", "b"]}


@dataclass(frozen=True)
class Dialect:
    """What one engine adds to the common SQL. MySQL has no SET DEFAULT, MATCH FULL or deferral."""

    serial: str
    actions: tuple[str, ...]
    match: tuple[str, ...] = ("",)
    timing: tuple[str, ...] = ("",)
    lenient: bool = True  # False where the engine refuses the rules that `_fitted` leaves out


POSTGRES = Dialect(
    serial="serial",
    actions=("CASCADE",) * 5 + ("SET NULL", "SET NULL", "SET DEFAULT", "RESTRICT", "NO ACTION"),
    match=("", "", "MATCH FULL"),
    timing=("", "", "", "DEFERRABLE INITIALLY DEFERRED"),
)
MYSQL = Dialect(
    serial="integer NOT NULL AUTO_INCREMENT",
    actions=("CASCADE",) * 5 + ("SET NULL", "SET NULL", "RESTRICT", "NO ACTION"),
    lenient=False,
)


@dataclass
class Table:
    name: str
    kind: str
    references: list = field(default_factory=list)  # (columns, parent, the parent's columns)

    @property
    def key(self):
        return KEYS[self.kind]


def random_schema(random, dialect):
    """Tables, and the statements that create them. Cycles and diamonds arise by themselves."""
    tables = [Table(f"t{n}", random.choice(list(KEYS))) for n in range(random.randint(2, 4))]
    creates, alters = [], []
    for position, table in enumerate(tables):
        key_type = dialect.serial if table.kind == "serial" else "integer NOT NULL"
        parts = [f"{column} {key_type}" for column in table.key] + [
            "code varchar(3) UNIQUE",
            "size integer NOT NULL DEFAULT 2 CHECK (size <> 0)",
        ]
        for number in range(random.randint(1 if position else 0, 3)):
            parent = random.choice(tables[:position] * 2 + tables)
            to = random.choice([parent.key, parent.key, ["code"]])
            columns = [f"r{number}{column}" for column in to]
            required = tables.index(parent) < position and random.random() < 0.25
            kind, default = ("varchar(3)", "'c1'") if to == ["code"] else ("integer", "1")
            options = " NOT NULL" * required + f" DEFAULT {default}" * (random.random() < 0.4)
            parts += [f"{column} {kind}{options}" for column in columns]
            own = ", ".join(columns)
            extra = random.choice(
                [f"UNIQUE ({own})", f"CHECK ({columns[0]} IS NOT NULL OR size < 3)"] + [""] * 10
            )
            match, on_delete, on_update, timing = map(
                random.choice, (dialect.match, dialect.actions, dialect.actions, dialect.timing)
            )
            if not dialect.lenient:
                goes_back = tables.index(parent) >= position
                extra, on_delete, on_update = _fitted(
                    extra, on_delete, on_update, required, goes_back
                )
            alters += [f"ALTER TABLE {table.name} ADD {extra}"] if extra else []
            alters.append(
                f"ALTER TABLE {table.name} ADD FOREIGN KEY ({own}) "
                f"REFERENCES {parent.name} ({', '.join(to)}) {match} "
                f"ON DELETE {on_delete} ON UPDATE {on_update} {timing}"
            )
            table.references.append((columns, parent, to))
        parts.append(f"PRIMARY KEY ({', '.join(table.key)})")
        creates.append(f"CREATE TABLE {table.name} ({', '.join(parts)})")
    random.shuffle(alters)
    return tables, creates + alters


def _fitted(extra, on_delete, on_update, required, goes_back):
    """MySQL allows no CHECK on a column that an action sets, and no SET NULL on a required one.
    An update that cascades round to its own table it takes as RESTRICT."""
    actions = [on_delete, "RESTRICT" if goes_back else on_update]
    actions = ["CASCADE" if required and each == "SET NULL" else each for each in actions]
    return "" if extra.startswith("CHECK") else extra, *actions


def read_rows(source, table):
    cursor = source.execute(f"SELECT * FROM {table.name} ORDER BY {', '.join(table.key)}")
    names = [column[0] for column in cursor.description]
    return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]


def random_write(random, tables, rows, kinds):
    """(kind, table, key, values), given each table's rows. Most are valid; many are not."""
    table, kind = random.choice(tables), random.choice(kinds)
    key = {column: random.randint(1, 20 // len(table.key) ** 2) for column in table.key}
    if kind != "insert" and rows[table.name] and random.random() < 0.95:
        row = random.choice(rows[table.name])
        key = {column: row[column] for column in table.key}
    if kind == "delete":
        return kind, table, key, {}

    chance = 0.85 if kind == "insert" else 0.4
    values = {}
    if random.random() < chance:
        values["code"] = random.choice([None, "long", *(f"c{n}" for n in range(1, 25))])
    if random.random() < 0.3 or (kind == "update" and not values):
        values["size"] = random.choice([None, 0, *range(1, 9)])
    for columns, parent, to in table.references:
        if random.random() < chance:
            stray = {
                column: random.choice([None, "c1" if column == "code" else 1]) for column in to
            }
            near = rows[parent.name] if random.random() < 0.9 else []
            chosen = random.choice(near or [stray])
            values |= {column: chosen[other] for column, other in zip(columns, to, strict=True)}
    if kind == "insert":
        # Gaps in a sequence promise nothing, and the store refuses some values before it counts.
        plausible = values.get("code") != "long" and None not in values.values()
        counted = table.kind == "serial" and values and plausible and random.random() < 0.4
        values |= {} if counted else key
    return kind, table, key, values


def as_sql(kind, table, key, values):
    where = " AND ".join(f"{column} = %s" for column in key)
    if kind == "insert":
        marks = ", ".join(["%s"] * len(values))
        return f"INSERT INTO {table.name} ({', '.join(values)}) VALUES ({marks})", [
            *values.values()
        ]
    if kind == "delete":
        return f"DELETE FROM {table.name} WHERE {where}", [*key.values()]
    assignments = ", ".join(f"{column} = %s" for column in values)
    return f"UPDATE {table.name} SET {assignments} WHERE {where}", [*values.values(), *key.values()]
