"""Whether one answer passes its case."""

import inspect
import json
from typing import Any

from pydantic_core import to_jsonable_python

from cargo_prefect.agents.spec import AgentSpec, Case
from cargo_prefect.api.errors import InputError, near_matches
from cargo_prefect.chat.schema import OutputSchema
from cargo_prefect.chat.wait import Reply
from cargo_prefect.loading import load_function

_ABSENT = object()


class Judge:
    """Checks an answer against one case of a gate.

    Refuses a case that could never pass, before anything is spent on it.
    """

    def __init__(self, case: Case, number: int, schema: OutputSchema | None, spec: AgentSpec) -> None:
        self.prompt, self.name = case.prompt, case.name or f"case {number}"
        self._case = case
        self._check = case.check
        if isinstance(case.check, str):
            self._check = load_function(case.check, "the gate's check", spec.locate)
        for path in case.expect:
            if schema is None:
                raise InputError(
                    f"The gate's {self.name} expects fields, but the agent has no output_schema."
                )
            if schema.fields and not {path, path.split(".")[0]} & {*schema.fields}:
                hint = near_matches(path, schema.fields)
                raise InputError(f"The gate's {self.name} expects {path!r}, which the schema lacks.{hint}")

    async def failure(self, reply: Reply) -> str | None:
        data = to_jsonable_python(reply.data, by_alias=True)
        for path, wanted in to_jsonable_python(self._case.expect).items():
            found = _at(data, path)
            if found is _ABSENT:
                return f"the answer has no {path}"
            if found != wanted or isinstance(found, bool) != isinstance(wanted, bool):
                return f"{path} is {_show(found)}, not {_show(wanted)}"
        for words in self._case.contains:
            if words.casefold() not in reply.text.casefold():
                return f"the answer does not contain {_show(words)}"
        if self._check is None:
            return None
        try:
            verdict = self._check(reply)
            verdict = await verdict if inspect.isawaitable(verdict) else verdict
            if isinstance(verdict, (tuple, list)) and any(item is False for item in verdict):
                return f"the check returned {verdict!r:.200}"
            # None fails: `re.search` returns it for no match, and so does a check that forgets to return.
            return None if verdict else f"the check returned {verdict!r}"
        except Exception as error:
            return f"the check raised {type(error).__name__}: {str(error)[:200]}".removesuffix(": ")


def _at(data: Any, path: str) -> Any:
    if isinstance(data, dict) and path in data:
        return data[path]
    for step in path.split("."):
        if isinstance(data, list):
            data = {str(index): item for index, item in enumerate(data)}
        data = data.get(step, _ABSENT) if isinstance(data, dict) else _ABSENT
    return data


def _show(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)[:200]
