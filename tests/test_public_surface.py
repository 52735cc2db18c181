"""Every public task, block and class describes each of its parameters, so that `help()` is enough."""

import dataclasses
import inspect
import pickle
import pydoc
import typing

import cloudpickle
import griffe
import pytest
from prefect import Task
from pydantic import BaseModel

import cargo_prefect
from cargo_prefect import agents, emulator, tasks
from cargo_prefect.docstrings import with_args
from cargo_prefect.tasks import aio

TASKS = {name: task for name, task in vars(tasks).items() if isinstance(task, Task)}


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("cargo_prefect")


def classes_in(annotation):
    """The package's classes that a type names, such as `Agent` in `list[Agent]`."""
    if inspect.isclass(annotation) and is_ours(annotation):
        yield getattr(annotation, "__pydantic_generic_metadata__", {}).get("origin") or annotation
    for argument in typing.get_args(annotation):
        yield from classes_in(argument)


def public_surface():
    """The tasks, the classes that they return, what the packages export, and each class's methods."""
    found = [getattr(module, name) for module in (cargo_prefect, agents, emulator) for name in module.__all__]
    # The functions of `agents` are what its tasks call. The emulator's page has a table of the quirks.
    found = [each for each in found if not (inspect.isfunction(each) and each.__name__ in TASKS)]
    found.remove(emulator.Quirks)
    for task in TASKS.values():
        found += classes_in(inspect.signature(task.fn).return_annotation)
    surface = {each.__name__: each for each in found if inspect.isclass(each) or inspect.isroutine(each)}
    for kind in filter(inspect.isclass, list(surface.values())):
        for name, method in inspect.getmembers(kind, inspect.isroutine):
            if is_ours(method) and not name.startswith(("_", "model_")) and parameters_of(method):
                surface[method.__qualname__] = method
    return surface | TASKS


def parameters_of(value):
    if inspect.isclass(value) and issubclass(value, BaseModel):
        return set(value.model_fields)
    if dataclasses.is_dataclass(value):
        return {field.name for field in dataclasses.fields(value) if not field.name.startswith("_")}
    if inspect.isclass(value):
        value = value.__init__
        if not is_ours(value):
            return set()
    return set(inspect.signature(getattr(value, "fn", value)).parameters) - {"self"}


def described_by(value):
    """The names that have an entry in the docstring, or in that of a base class."""
    names = set()
    for each in filter(is_ours, value.__mro__) if inspect.isclass(value) else [value]:
        for section in griffe.Docstring(each.__doc__ or "").parse("google", warnings=False):
            if section.kind.value in ("parameters", "attributes"):
                names |= {entry.name.lstrip("*") for entry in section.value if entry.description}
    return names


def test_each_parameter_is_described_and_no_other():
    faults = {}
    for name, value in public_surface().items():
        if not value.__doc__:
            faults[name] = "has no docstring"
        elif wrong := parameters_of(value) ^ described_by(value):
            faults[name] = sorted(wrong)

    assert faults == {}


@pytest.mark.parametrize("module", [tasks, aio])
def test_each_task_can_be_sent_to_another_process(module):
    for task in (getattr(module, name) for name in TASKS):
        copy = pickle.loads(cloudpickle.dumps(task))
        assert list(inspect.signature(copy.fn).parameters) == list(inspect.signature(task.fn).parameters)


@pytest.mark.parametrize("module", [tasks, aio])
def test_help_shows_a_readable_signature_and_each_option_of_a_bulk_run(module):
    shown = pydoc.render_doc(module.estimate_batch, renderer=pydoc.plaintext)

    assert "\n    cargo: CargoCredentials,\n" in shown
    for name in inspect.signature(module.estimate_batch.fn).parameters:
        assert f"\n        {name}: " in shown


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Do it.", "Do it.\n\nArgs:\n    a: One."),
        ("Do it.\n\nArgs:\n    b: Two.", "Do it.\n\nArgs:\n    a: One.\n    b: Two."),
        ("Do it.\n\nReturns:\n    It.", "Do it.\n\nArgs:\n    a: One.\n\nReturns:\n    It."),
    ],
)
def test_entries_are_added_in_their_place(before, after):
    assert with_args(before, "a: One.") == after
