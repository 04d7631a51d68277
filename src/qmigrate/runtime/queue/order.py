"""SQL's order on MongoDB.

MongoDB sorts NULL and NaN first, and an enum as text. So a sort key is cut into parts that it does
sort as SQL would, and a tier is one part of each key. Every tier is one range of the claim index.
"""

from dataclasses import dataclass
from itertools import product
from math import inf, nan

from qmigrate.plan.model import RESERVED_PREFIX
from qmigrate.plan.queue import SortKey
from qmigrate.plan.queue_indexes import claim_sort
from qmigrate.runtime.client import Document
from qmigrate.runtime.queue.terms import Terms, all_of


@dataclass(frozen=True)
class Tier:
    filter: Document
    ranks: dict[str, int]  # this tier's part of each key that has several


class Order:
    def __init__(self, terms: Terms) -> None:
        self.sort: Document = dict(claim_sort(terms.queue, terms.collection))
        keys = terms.queue.sort_keys
        parts = [_parts(key, terms) for key in keys]
        rank_fields = {
            key.field: f"{RESERVED_PREFIX}_rank_{position}"
            for position, key in enumerate(keys)
            if len(parts[position]) > 1
        }
        self.tiers = [
            Tier(
                all_of(*(part for _, part in choice)),
                {
                    rank_fields[key.field]: rank
                    for key, (rank, _) in zip(keys, choice, strict=True)
                    if key.field in rank_fields
                },
            )
            for choice in product(*(enumerate(options) for options in parts))
        ]
        # Whether each tier wholly precedes the next. If not, their heads must be merged.
        self.in_turn = all(
            len(parts[later]) == 1 or keys[earlier].ranks
            for later in range(len(keys))
            for earlier in range(later)
        )
        self._merged_sort: Document = {}
        for field, direction in self.sort.items():
            if field in rank_fields:
                self._merged_sort[rank_fields[field]] = 1
            self._merged_sort[field] = direction
        self._collection = terms.queue.collection

    def pipeline(self, conditions: list[Document], limit: int, skip: int = 0) -> list[Document]:
        """The first jobs that match any of these conditions, which must not overlap."""
        page: list[Document] = [*([{"$skip": skip}] if skip else []), {"$limit": limit}]
        if len(self.tiers) == len(conditions) == 1:
            return [{"$match": conditions[0]}, {"$sort": self.sort}, *page]
        branches: list[list[Document]] = [
            [
                {"$match": all_of(condition, tier.filter)},
                {"$sort": self.sort},
                {"$limit": skip + limit},
                *([{"$set": tier.ranks}] if tier.ranks else []),
            ]
            for condition, tier in product(conditions, self.tiers)
        ]
        first, *others = branches
        unions = [{"$unionWith": {"coll": self._collection, "pipeline": rest}} for rest in others]
        return [*first, *unions, {"$sort": self._merged_sort}, *page]


def _parts(key: SortKey, terms: Terms) -> list[Document]:
    field = key.field
    column = terms.columns.get(field)
    due = terms.queue.due_time
    never_due_if_null = due and due.field == field and not due.null_is_due
    nullable = terms.may_be_null(field) and not never_due_if_null
    nulls_first = key.nulls == "first" if key.nulls else key.descending

    parts: list[Document]
    if key.ranks:
        parts = [{field: value} for value in key.ranks]
        if not (column and column.enum and set(column.enum) <= set(key.ranks)):
            parts.append({field: {"$nin": [*key.ranks, None]}})  # unlisted values are not stranded
    elif terms.type_of(field) in ("double", "decimal"):
        parts = [{field: {"$gte": -inf}}, {field: nan}]
    elif not nullable or nulls_first != key.descending:
        return [{}]
    else:
        parts = [{field: {"$ne": None}}]
    if key.descending:
        parts.reverse()
    if nullable:
        parts.insert(0 if nulls_first else len(parts), {field: None})
    return parts
