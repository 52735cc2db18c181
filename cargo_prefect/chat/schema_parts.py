"""Looking into a JSON Schema that has no references."""

from typing import Any

from cargo_prefect.api.base import JSON


def branches_of(schema: Any) -> list[JSON]:
    """A schema, or those of which it is a union or an intersection."""
    if not isinstance(schema, dict):
        return []
    parts = [part for keyword in ("anyOf", "oneOf", "allOf") for part in schema.get(keyword, ())]
    own = [schema] if not parts or "properties" in schema else []
    return own + [branch for part in parts for branch in branches_of(part)]


def choices_of(branch: JSON) -> list[Any]:
    """The values of an enum, a constant or a boolean. Empty for anything else."""
    if "boolean" in (branch["type"] if isinstance(branch.get("type"), list) else [branch.get("type")]):
        return [True, False]
    return list(branch.get("enum") or ([branch["const"]] if "const" in branch else []))


def parts_of(branches: list[JSON], keyword: str) -> list[JSON]:
    """The schemas that some branches give under a keyword, such as `items`."""
    return [each[keyword] for each in branches if isinstance(each.get(keyword), dict)]


def fields_of(schema: Any) -> dict[str, JSON]:
    """The schema of each field that an object may have, in any of its branches."""
    named = parts_of(branches_of(schema), "properties")
    kinds = {name: [each[name] for each in named if name in each] for fields in named for name in fields}
    return {name: its[0] if len(its) == 1 else {"anyOf": its} for name, its in kinds.items()}
