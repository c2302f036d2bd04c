"""Batch files for the tests."""

import json
from pathlib import Path


def write_rows(path, rows):
    """A dict becomes a line of JSON; bytes are a line as they are."""
    lines = [row if isinstance(row, bytes) else json.dumps(row).encode() for row in rows]
    Path(path).write_bytes(b"".join(line + b"\n" for line in lines))


def prompts(count, **fields):
    return [{"id": f"q{number}", "prompt": f"story {number}", **fields} for number in range(1, count + 1)]


def records(path):
    return sorted(map(json.loads, Path(path).read_bytes().splitlines()), key=lambda record: record["row"])


def lines(path):
    """An output's bytes, apart from their order."""
    return sorted(Path(path).read_bytes().splitlines(keepends=True))


def count_lines(path):
    return Path(path).read_bytes().count(b"\n") if Path(path).exists() else 0
