"""The options that read or write a database."""

from typing import Any

import click
lazy from prefect.blocks.system import Secret

from cargo_prefect.cli.common import load_block, option_group
lazy from cargo_prefect.records import Query, Table

source_options = option_group(
    click.option(
        "--database",
        metavar="URL",
        envvar="CARGO_PREFECT_DATABASE",
        show_envvar=True,
        help="A SQLAlchemy URL.",
    ),
    click.option("--database-block", metavar="NAME", help="A Secret block that holds that URL."),
    click.option("--from-table", metavar="NAME", help="Read this table, in place of INPUT."),
    click.option("--query", metavar="SQL", help="Read this query, in place of INPUT."),
)
target_options = option_group(
    click.option("--to-table", metavar="NAME", help="Write the answers to this table, in place of --to."),
    click.option("--key", metavar="COLUMN", multiple=True, help="Identifies a row. Repeat it for several."),
    click.option(
        "--column",
        metavar="TABLE_COLUMN=RESULT_COLUMN",
        multiple=True,
        help="Write only these columns, such as tier=cargo_answer.tier.",
    ),
)


def use_tables(options: dict[str, Any]) -> None:
    """Take the table options out of `options`, and set its `records` and `to` from them."""
    taken = ("database", "database_block", "from_table", "query", "to_table", "key", "column")
    url, block, source, query, target, key, pairs = (options.pop(name, None) for name in taken)
    if sum(each is not None for each in (options["records"], source, query)) != 1:
        raise click.UsageError("Give one of INPUT, --from-table and --query.")
    if target is not None and options["to"] is not None:
        raise click.UsageError("Give --to or --to-table, not both.")
    if pairs and (target is None or not all("=" in pair for pair in pairs)):
        raise click.UsageError("--column goes with --to-table, and is written like tier=cargo_answer.tier.")
    if (source, query, target) == (None, None, None):
        return
    if not (url or block):
        raise click.UsageError("A table or a query needs --database or --database-block.")
    if block:
        url = load_block(Secret, block)
    if source is not None:
        options["records"] = Table(url, source, key=key or None)
    elif query is not None:
        options["records"] = Query(url, query)
    if target is not None:
        columns = dict(pair.split("=", 1) for pair in pairs)
        options["to"] = Table(url, target, key=key or None, columns=columns or None)
