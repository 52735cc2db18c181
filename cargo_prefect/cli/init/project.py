"""The files of a new project, made from the repository's own pipelines and from `project_template/`."""

import ast
import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path
from string import Template
from typing import Any

import yaml

# A wheel has these folders under `files` (see pyproject.toml). An editable install reads the checkout's.
_PACKAGED = Path(__file__).parent / "files"
SOURCE = _PACKAGED if _PACKAGED.is_dir() else Path(__file__).parents[3]
_TEMPLATE = SOURCE / "project_template"
_SUPPORTING_FOLDERS = ("blocks/agents", "flows/examples")

Deployment = dict[str, Any]
"""An entry of prefect.yaml."""


def pipeline_names() -> list[str]:
    """The pipelines that a project can have. Each is named for its file in `flows/`."""
    return list(_deployments())


def project_files(name: str, pipelines: Collection[str]) -> dict[str, bytes]:
    """The contents of a project's files, by their paths within it.

    Args:
        name: The project's name.
        pipelines: Some of `pipeline_names()`.
    """
    deployments = {key: entry for key, entry in _deployments().items() if key in pipelines}
    files = {
        "README.md": _readme(name, list(deployments.values())).encode(),
        "prefect.yaml": _prefect_yaml(name, deployments.values()).encode(),
        # Under its real name, it would apply to this repository and its builds.
        ".gitignore": (_TEMPLATE / "gitignore").read_bytes(),
    }
    for path in ["pytest.ini", "tests/conftest.py", *(f"tests/test_{key}.py" for key in deployments)]:
        files[path] = (_TEMPLATE / path).read_bytes()
    for path in ["blocks/save_blocks.py", *(f"flows/{key}.py" for key in deployments)]:
        files[path] = (SOURCE / path).read_bytes()
    return dict(sorted(_with_supporting_files(files).items()))


def _deployments() -> dict[str, Deployment]:
    """The repository's deployment of each flow in `flows/`, by its pipeline's name."""
    entries = yaml.safe_load((SOURCE / "deployments/prefect.yaml").read_bytes())["deployments"]
    by_file = {Path(entry["entrypoint"].partition(":")[0]): entry for entry in entries}
    return {file.stem: entry for file, entry in sorted(by_file.items()) if file.parent.name == "flows"}


def _with_supporting_files(files: dict[str, bytes]) -> dict[str, bytes]:
    """Add each spec, knowledge file and example that `files` mention by name, and those that they mention."""
    text = b"\n".join(files.values())
    mentioned = {
        path.relative_to(SOURCE).as_posix(): path.read_bytes()
        for folder in _SUPPORTING_FOLDERS
        for path in (SOURCE / folder).rglob("*.*")
        if re.search(rb"(?<![\w.-])" + re.escape(path.name.encode()), text)
    }
    return files if mentioned.keys() <= files.keys() else _with_supporting_files(files | mentioned)


def _prefect_yaml(name: str, deployments: Iterable[Deployment]) -> str:
    """A prefect.yaml with these deployments, and every schedule paused."""
    paused = [
        {"name": entry["name"], "entrypoint": entry["entrypoint"]}
        | entry
        | {"schedules": [schedule | {"active": False} for schedule in entry["schedules"]]}
        for entry in deployments
    ]
    # By way of JSON, so that shared settings are spelt out for each deployment and not written as aliases.
    document = json.loads(json.dumps({"name": name, "deployments": paused}))
    header = (_TEMPLATE / "prefect.yaml").read_text(encoding="utf-8")
    return f"{header}\n{yaml.safe_dump(document, sort_keys=False, allow_unicode=True)}"


def _readme(name: str, deployments: list[Deployment]) -> str:
    """The project's README, which lists these deployments and runs the first."""
    described = [_describe(entry) for entry in deployments]
    return Template((_TEMPLATE / "README.md").read_text(encoding="utf-8")).substitute(
        name=name,
        pipelines="\n".join("| `{}` | `{}` | {} |".format(*each) for each in described),
        deployment=described[0][0],
    )


def _describe(deployment: Deployment) -> tuple[str, str, str]:
    """A deployment's full name, its flow's file, and that file's first line. The flow is not imported."""
    file, _, function = deployment["entrypoint"].partition(":")
    module = ast.parse((SOURCE / file).read_bytes())
    [flow] = [node for node in module.body if isinstance(node, ast.FunctionDef) and node.name == function]
    [decorator] = flow.decorator_list
    options = {node.arg: node.value for node in ast.walk(decorator) if isinstance(node, ast.keyword)}
    summary = (ast.get_docstring(module) or "").partition("\n")[0]
    return f"{ast.literal_eval(options['name'])}/{deployment['name']}", file, summary
