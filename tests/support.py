import asyncio
import contextlib
import csv
import os
import sqlite3
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from tests.harness.processes import Process, python

COMMAND = [sys.executable, "-m", "cargo_prefect"]
SEND = "POST ai/messages"
SUBMIT = "POST orchestration/actions/execute-batch"
SPEND = {"chat": SEND, "server": SUBMIT}
WRITE_ACTION = {
    "kind": "tool",
    "slug": "send",
    "name": "Send",
    "description": None,
    "toolUuid": "t",
    "templateSlug": None,
    "config": {},
    "isBulkAllowed": False,
    "waitUntilFinished": True,
}
SCHEMA = {
    "type": "object",
    "properties": {"score": {"type": "integer", "minimum": 0, "maximum": 10**9}, "note": {"type": "string"}},
    "required": ["score", "note"],
}


def companies(count, start=0):
    return [{"Company": f"Company {number}"} for number in range(start, start + count)]


def prompts(count, start=0):
    return [f"Score {row['Company']}" for row in companies(count, start)]


def coder(emulator, secret):
    variables = [{"key": "NPM_TOKEN", "type": "secret", "secretValue": secret}]
    if emulator.quirks.harness_generation == "state":
        return {"slug": "claudeCode", "env_vars": variables}
    return {"slug": "claudeCode", "repository": {"repository": "acme/site", "env": variables}}


def write_csv(path, rows):
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    return path


def read_csv(path):
    with open(path, newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def edit_in_a_spreadsheet(output, to, edits):
    """Keep the header and the edited rows of a workbook. `edits` are by row number, then by column."""
    import openpyxl

    book = openpyxl.load_workbook(output)
    sheet, header = book.active, [cell.value for cell in book.active[1]]
    for number in range(sheet.max_row, 1, -1):
        for column, value in edits.get(number - 2, {}).items():
            sheet.cell(number, header.index(column) + 1).value = value
        if number - 2 not in edits:
            sheet.delete_rows(number)
    book.save(to)
    return to


def billed(emulator):
    return Counter(charge.prompt for charge in emulator.ledger())


def once_each(texts):
    return Counter(set(texts))


def start(*arguments, env=None, short_lease=False, **options):
    """The command line, as a process that the test may kill."""
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    program = [Path(__file__).with_name("short_lease.py")] if short_lease else COMMAND[1:]
    command = [python("command"), *program, *map(str, arguments)]
    return Process(command, env=os.environ | (env or {}), **streams | options)


def copy_journal(source, target):
    """A consistent copy, as a backup makes, even while a run is using the journal."""
    with (
        contextlib.closing(sqlite3.connect(source)) as live,
        contextlib.closing(sqlite3.connect(target)) as copy,
    ):
        live.backup(copy)


def wait_until(condition, seconds=60, pause=0.02):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out waiting"
        time.sleep(pause)


async def until(condition, seconds=60):
    await asyncio.to_thread(wait_until, condition, seconds)
