"""`tdsl cache`: looking after the tuning results and the binaries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from tdsl.autotune import store
from tdsl.autotune.results import PASSED_OVER, local_folder
from tdsl.autotune.store import Record, Unreadable
from tdsl.cli import output
from tdsl.cli.output import Result, command, duration
from tdsl.ir.errors import ConfigError
from tdsl.runtime import binaries, files, settings

app = typer.Typer(help="Look after the tuning cache.", no_args_is_help=True)


def _records(*folders: Path) -> Iterator[tuple[Path, Record | Unreadable]]:
    for path in (path for folder in folders for path in store.record_paths(folder)):
        try:
            if record := store.read(path):
                yield path, record
        except Unreadable as problem:
            yield path, problem


def _damaged_binaries(cache_dir: Path) -> list[Path]:
    kept = sorted(binaries.binary_folder(cache_dir).glob("*.zip"))
    return [path for path in kept if binaries.read_binary(path) is None]


@app.command()
@command
def ls() -> Result:
    """List the tuning results: those to commit, and those that calls found."""
    now = settings.resolve()
    rows: list[dict[str, Any]] = []
    problems = []
    for place, folder in (("tuning_cache", now.tuning_cache), ("cache_dir", local_folder(now.cache_dir))):
        for path, record in _records(folder):
            if isinstance(record, Unreadable):
                problems.append(str(record))
                continue
            about = {"kernel": record.kernel, "device": path.parent.name, "in": place, "path": path}
            rows += (about | asdict(entry) for entry in record.entries)
    rows.sort(key=lambda row: (row["kernel"], row["device"]))
    cells = (
        (
            row["kernel"],
            row["device"],
            " ".join(map(str, row["sizes"])),
            duration(row["microseconds"] / 1e6),
            f"{row['untuned_microseconds'] / row['microseconds']:.2f}×",
            row["in"],
            output.assigned(row["config"]),
        )
        for row in rows
    )
    sizes = [path.stat().st_size for path in binaries.binary_folder(now.cache_dir).glob("*.zip")]
    totals = f"{len(rows)} entries; {len(sizes)} binaries ({sum(sizes) / 2**20:.1f} MiB) in {now.cache_dir}"
    table = output.table(["kernel", "device", "sizes", "time ", "gain ", "in", "config"], cells)
    data = {"entries": rows, "problems": problems, "binaries": len(sizes), "binary_bytes": sum(sizes)}
    return Result(data, [table, *problems, totals])


@app.command()
@command
def verify() -> Result:
    """Read every tuning file and binary. Exit with 1 if one cannot be used."""
    now = settings.resolve()
    records = [record for _, record in _records(now.tuning_cache, local_folder(now.cache_dir))]
    problems = [str(record) for record in records if isinstance(record, Unreadable)]
    problems += (f"{path} fails its checksum" for path in _damaged_binaries(now.cache_dir))
    summary = f"{len(records)} tuning files read, {len(problems)} problems"
    return Result({"files": len(records), "problems": problems}, [*problems, summary], bool(problems))


@app.command()
@command
def prune(
    damaged: Annotated[bool, typer.Option("--damaged", help="Also delete damaged tuning files.")] = False,
    device: Annotated[
        str | None, typer.Option(help="Also delete the results for this kind of device.")
    ] = None,
    keep: Annotated[
        str, typer.Option(metavar="SIZE", help="Keep this much of the latest binaries.")
    ] = "2GiB",
) -> Result:
    """Delete damaged and long-unused binaries, and what killed processes left."""
    now = settings.resolve()
    try:
        most = settings.parse("workspace_limit", keep)
    except ConfigError:
        raise ConfigError(f"--keep cannot be {keep!r}", 'Give a size such as "256MiB".') from None
    doomed = _damaged_binaries(now.cache_dir)
    doomed += files.abandoned(now.cache_dir) + files.abandoned(now.tuning_cache)
    for path, record in _records(now.tuning_cache, local_folder(now.cache_dir)):
        if path.parent.name == device or (damaged and isinstance(record, Unreadable) and not record.newer):
            doomed.append(path)
    marks = local_folder(now.cache_dir).glob(f"*/*{PASSED_OVER}")
    doomed += (path for path in marks if path.parent.name == device)
    for path in doomed:
        path.unlink(missing_ok=True)
    doomed += [] if most is None else binaries.shrink(binaries.binary_folder(now.cache_dir), most)
    return Result({"deleted": doomed}, [f"deleted {len(doomed)} files"])


@app.command()
@command
def merge(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Tuning caches, or cache_dirs.")],
) -> Result:
    """Add other folders' results to the tuning cache. Of two for the same sizes, the faster stays."""
    into = settings.resolve().tuning_cache
    for folder in folders:
        if not folder.is_dir():
            raise ConfigError(f"there is no folder {folder}")
    changed, problems = set(), []
    for path, record in _records(*folders, *map(local_folder, folders)):
        target = into / path.parent.name / path.name
        try:
            if isinstance(record, Unreadable):
                raise record
            if store.add(target, record.kernel, record.entries):
                changed.add(target)
        except Unreadable as problem:
            problems.append(str(problem))
    summary = f"changed {len(changed)} files in {into}"
    return Result({"changed": sorted(changed), "problems": problems}, [*problems, summary], bool(problems))
