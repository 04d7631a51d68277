"""A collection's validator: NOT NULL, types, enums, lengths and CHECKs."""

from collections.abc import Iterator
from typing import Any

from qmigrate.plan.model import Collection, Column, FieldType
from qmigrate.runtime.client import Document

# Marks a validator that qmigrate may replace. Any other is the user's own.
_TITLE = "qmigrate"
REJECT_ALL: Document = {"$jsonSchema": {"title": _TITLE, "not": {}}}

# Drivers choose a number's BSON type by its value: Node sends 5000000000 as a double.
_WHOLE = {"bsonType": ["int", "long", "double"], "multipleOf": 1}
_TYPES: dict[FieldType, Document] = {
    "bool": {"bsonType": ["bool"]},
    "int": _WHOLE | {"minimum": -(2**31), "maximum": 2**31 - 1},
    "long": _WHOLE,
    "double": {"bsonType": ["number"]},
    "decimal": {"bsonType": ["number"]},
    "string": {"bsonType": ["string"]},
    "uuid": {"bsonType": ["binData"]},
    "binary": {"bsonType": ["binData"]},
    "date": {"bsonType": ["date"]},
    "day": {"bsonType": ["date"]},
    "array": {"bsonType": ["array"]},
    "object": {"bsonType": ["object"]},
}


def validator_of(collection: Collection) -> Document:
    """Empty where the plan has no rule to keep."""
    fields = collection.fields()
    if not fields and not collection.checks:
        return {}
    schema: Document = {"title": _TITLE}
    if required := [name for name, column in fields.items() if column.required]:
        schema["required"] = required
    schema["properties"] = {
        name: _field_schema(column)
        for name, column in fields.items()
        if column.stored_type != "json"
    }
    checks = [check.value for check in collection.checks.values()]
    return {"$jsonSchema": schema} | ({"$and": checks} if checks else {})


def is_ours(validator: Document) -> bool:
    return not validator or validator.get("$jsonSchema", {}).get("title") == _TITLE


def broken_rules(collection: Collection, error_info: Document) -> list[str]:
    """The rules that the server's account of a refused write names, without its values."""
    details = error_info.get("details", {})
    if "clausesNotSatisfied" not in details:
        return list(_schema_faults(details))
    faults: list[str] = []
    names = list(collection.checks)
    for clause in details["clausesNotSatisfied"]:
        faults += _schema_faults(clause["details"])
        for check in clause["details"].get("clausesNotSatisfied", ()):
            # The target's validator may come from another version of the plan.
            faults += [f"check {name} fails" for name in names[check["index"] :][:1]]
    return faults


def _field_schema(column: Column) -> Document:
    schema = dict(_TYPES[column.stored_type])
    if column.unsigned and not column.as_:
        schema["minimum"] = 0
        schema["bsonType"] = schema["bsonType"] + ["decimal"] * (column.type == "long")
    null: list[Any] = [] if column.required else [None]
    schema["bsonType"] = schema["bsonType"] + ["null"] * len(null)
    if column.type == "string" == column.stored_type:
        if column.enum:
            schema["enum"] = [*column.enum, *null]
        if column.max_length is not None:
            schema["maxLength"] = column.max_length
    return schema


_FAULTS = {
    "bsonType": "is null or of the wrong type",
    "enum": "is not one of its labels",
    "maxLength": "is too long",
    "multipleOf": "is not a whole number",
}


def _schema_faults(details: Document) -> Iterator[str]:
    for rule in details.get("schemaRulesNotSatisfied", ()):
        if rule.get("operatorName") == "not":
            yield "`qmigrate rollback` has shut out writers"
        for name in rule.get("missingProperties", ()):
            yield f"{name} is required"
        for field in rule.get("propertiesNotSatisfied", ()):
            fault = _FAULTS.get(field["details"][0].get("operatorName"), "is out of range")
            yield f"{field['propertyName']} {fault}"
