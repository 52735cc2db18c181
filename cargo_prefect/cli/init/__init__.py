"""`cargo-prefect init`"""

import shlex
from pathlib import Path

import click

from cargo_prefect.api.errors import InputError
from cargo_prefect.cli.init.project import pipeline_names, project_files


@click.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.option(
    "--pipeline",
    "pipelines",
    type=click.Choice(pipeline_names()),
    multiple=True,
    help="A pipeline to include. Repeat it for several.  [default: all]",
)
def init(folder: Path, pipelines: tuple[str, ...]) -> None:
    """Start a project of your own in FOLDER: flows, agents, paused schedules, sample data and tests.

    Nothing is overwritten. If FOLDER has another file of the same name, nothing is written.
    """
    files = project_files(folder.resolve().name, pipelines or pipeline_names())
    try:
        written = _write_missing(folder, files)
    except OSError as error:
        raise InputError(
            f"Cannot write {error.filename or folder}: {error.strerror}. Correct that, and run this again."
        ) from None
    click.echo(f"Wrote in {folder}:" if written else f"{folder} already has every file.")
    for name in written:
        click.echo(f"  {name}")
    click.echo(
        "\nREADME.md takes it from here to a deployed flow. First run the tests, which need no account:\n\n"
        f"  cd {shlex.quote(str(folder))}\n  pip install pytest\n  pytest"
    )


def _write_missing(folder: Path, files: dict[str, bytes]) -> list[str]:
    """Write the files that `folder` lacks, and return their names. Writes none if one of its own differs."""
    present = [name for name in files if (folder / name).exists()]
    different = [n for n in present if (folder / n).is_dir() or (folder / n).read_bytes() != files[n]]
    if different:
        raise InputError(
            f"Nothing was written, since {folder} has its own {', '.join(different)}. "
            "Give a new folder, and copy what you need from there."
        )
    missing = [name for name in files if name not in present]
    for name in missing:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(files[name])
    return missing
