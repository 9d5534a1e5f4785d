"""The tuning files and the binary cache: their formats, and what faults do to them."""

import errno
import json
import os
import signal
import time
from pathlib import Path

import filelock
import pytest
import torch
from tuning import entries, forget_binaries, forked, only_candidates

import tdsl
from tdsl.autotune import store
from tdsl.autotune.results import device_kind
from tdsl.autotune.store import Entry, Unreadable
from tdsl.cli import main
from tdsl.cli.subject import load
from tdsl.runtime import binaries, files
from tdsl.runtime.cpu import CpuBackend

pytestmark = pytest.mark.usefixtures("folders")
SAMPLE = (Path(__file__).parent / "version_1.json").read_text()
SAMPLE_ENTRY = Entry(
    (4096, 1000), 132, {"inner": 1024, "lane": 2, "outer": 2, "split": 1, "warps": 4}, 12.5, 20, 15
)


def doubles(**options):
    function = load("model.py:scale").with_options(**options)
    assert function(torch.ones(3, 4)).eq(2).all()
    return function.cache_info()


@pytest.mark.parametrize(
    "data",
    [
        SAMPLE.encode(),
        SAMPLE.replace("\n", "\r\n").encode("utf-8-sig"),
        json.dumps(json.loads(SAMPLE), indent="\t").encode("utf-16"),
    ],
    ids=["as written", "CRLF and a mark", "tabs in UTF-16"],
)
def test_a_version_1_file_reads_however_it_was_saved(data, tmp_path):
    (path := tmp_path / "sample.json").write_bytes(data)
    assert store.read(path) == store.Record("softmax_kernel", (SAMPLE_ENTRY,))


def test_what_is_written_is_version_1(tmp_path):
    store.add(
        tmp_path / "new.json",
        "softmax_kernel",
        [store.read(Path(__file__).parent / "version_1.json").entries[0]],
    )
    assert (tmp_path / "new.json").read_text() == SAMPLE


DAMAGE = {
    "is damaged": lambda text: text[: len(text) // 2],
    "from a newer tdsl": lambda text: text.replace('"version": 1', '"version": 2'),
    "merge conflict": lambda text: f"<<<<<<< HEAD\n{text}=======\n{text}>>>>>>> theirs\n",
    "over 1 MB": lambda text: text + " " * 1_000_000,
    "no valid config": lambda text: text.replace('"outer": ', '"outer": "exit()", "was": '),
    "no valid microseconds": lambda text: text.replace('"microseconds": ', '"microseconds": NaN, "was": '),
    "lacks a version": lambda text: "[[]]",
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_file_that_cannot_be_read_is_skipped_with_a_warning_and_left_as_it_is(reason, folders, cli):
    assert cli("warm", "model.py:scale", "B=3", "T=4").status == 0
    (path,) = store.record_paths(folders.shared)
    path.write_text(damaged := DAMAGE[reason](path.read_text()))
    with pytest.warns(UserWarning, match=reason):
        doubles()
    with pytest.warns(UserWarning, match=reason):
        again = cli("warm", "model.py:scale", "B=3", "T=4")
    assert again.status == 1 and reason in again.out
    assert len(entries(folders.cache / "tuning")) == 1  # the measurement is not lost
    assert cli("cache", "verify").status == 1 and cli("cache", "prune").status == 0
    assert path.read_text() == damaged
    cli("cache", "prune", "--damaged")
    assert path.exists() == (reason == "from a newer tdsl")


@pytest.mark.parametrize("change", [{"outer": 3}, {"unknown": 1}, {"vendor": 1}])
def test_an_illegal_config_is_skipped_and_warm_replaces_it(change, folders, cli):
    cli("warm", "model.py:scale", "B=3", "T=4")
    (path,) = store.record_paths(folders.shared)
    document = json.loads(path.read_text())
    document["entries"][0]["config"] |= change
    path.write_text(json.dumps(document))
    with pytest.warns(UserWarning, match="is not a config of its kernel"):
        doubles(tune="frozen")
    with pytest.warns(UserWarning):
        assert cli("warm", "model.py:scale", "B=3", "T=4").status == 0
    assert doubles(tune="frozen").compiles == 0


def test_merging_keeps_the_faster_entry_in_any_order():
    slow, fast, other = (Entry((n,), 2, {"outer": time}, time, 9, 2) for n, time in ((8, 4), (8, 2), (4, 8)))
    assert store.merged([slow, fast, other]) == store.merged([other, fast, slow]) == (other, fast)


def test_a_file_never_grows_past_what_can_be_read(tmp_path):
    with pytest.raises(Unreadable, match="past 1 MB"):
        store.add(
            tmp_path / "big.json", "big", [Entry((n,), 2, SAMPLE_ENTRY.config, 1, 1, 1) for n in range(9999)]
        )


def test_a_writer_that_never_lets_go_costs_a_warning(folders, monkeypatch):
    only_candidates(monkeypatch)
    monkeypatch.setattr(store, "_LOCK_SECONDS", 0.05)
    (folder := folders.cache / "tuning" / device_kind(CpuBackend())).mkdir(parents=True)
    with filelock.FileLock(folder / ".lock"), pytest.warns(UserWarning, match="locked by another process"):
        assert [doubles().tunings, doubles().tunings] == [1, 0]


def test_eight_processes_warm_one_folder_at_once(folders):
    def warm(number):
        main(["warm", "model.py:scale", "B=3", f"T={','.join(str(number + 8 * n) for n in range(1, 4))}"])

    processes = [forked(warm, number) for number in range(8)]
    assert [process.join() or process.exitcode for process in processes] == [0] * 8
    assert [entry.sizes for entry in entries(folders.shared)] == [(3, size) for size in range(8, 32)]
    assert all(map(binaries.read_binary, (folders.cache / "binaries").iterdir()))


@pytest.mark.parametrize("moment", ["compiling", "writing a binary", "writing an entry"])
def test_a_killed_process_loses_no_entry_and_blocks_nobody(moment, folders, cli):
    cli("warm", "model.py:scale", "B=3", "T=4")
    before = entries(folders.shared)

    def die_in_time():
        real = os.replace

        def die(*_):
            os.kill(os.getpid(), signal.SIGKILL)

        suffix = ".json" if moment == "writing an entry" else ".zip"
        os.replace = lambda old, new: die() if new.suffix == suffix else real(old, new)
        CpuBackend.compile = die if moment == "compiling" else CpuBackend.compile
        main(["warm", "model.py:scale", "B=3", "T=9", *["factor=5"] * (suffix == ".zip")])

    (process := forked(die_in_time)).join()
    assert process.exitcode == -signal.SIGKILL and entries(folders.shared) == before
    with filelock.FileLock(store.record_paths(folders.shared)[0].with_name(".lock"), timeout=0):
        pass
    assert cli("warm", "model.py:scale", "B=3", "T=9", "factor=2,5").status == 0
    assert len(entries(folders.shared)) == 3 and cli("cache", "verify").status == 0
    litter = list(folders.root.rglob("*.unfinished"))
    for path in litter:
        os.utime(path, (0, 0))
    assert len(cli("cache", "prune", "--json").data["deleted"]) == len(litter) == (moment != "compiling")


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_disk_costs_a_warning_and_no_old_entry(code, folders, cli, monkeypatch):
    cli("warm", "model.py:scale", "B=3", "T=400")
    before = {path: path.read_bytes() for path in folders.root.rglob("*") if path.suffix in (".json", ".zip")}

    def failing(path, mode):
        if code == errno.ENOSPC:
            path.write_bytes(b'{"ver')
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(files, "open", failing, raising=False)
    only_candidates(monkeypatch)
    with pytest.warns(UserWarning, match=os.strerror(code)):
        assert [doubles().tunings, doubles().tunings] == [1, 0]
    with pytest.warns(UserWarning, match="cannot keep binaries"):
        assert cli("warm", "model.py:scale", "B=3", "T=9", "factor=3").status == 1
    assert {path: path.read_bytes() for path in before} == before
    assert not list(folders.root.rglob("*.unfinished"))


@pytest.mark.parametrize("fault", ["truncated", "one bit", "another kernel's"])
def test_a_damaged_binary_is_compiled_again_and_never_loaded(fault, folders, cli):
    doubles(tune="off")
    (path,) = (folders.cache / "binaries").iterdir()
    load("model.py:scale").with_options(tune="off")(torch.ones(3, 4), 5)
    (other,) = set((folders.cache / "binaries").iterdir()) - {path}
    data = path.read_bytes()
    flipped = data[:900] + bytes([data[900] ^ 1]) + data[901:]
    path.write_bytes(
        {"truncated": data[:-40], "one bit": flipped, "another kernel's": other.read_bytes()}[fault]
    )
    forget_binaries()
    assert str(path) in cli("cache", "verify").out
    with pytest.raises(tdsl.CacheMiss):
        doubles(tune="frozen")
    assert doubles(tune="off").compiles == 1 and cli("cache", "verify").status == 0


def test_the_binaries_unused_for_longest_go_when_the_folder_is_full(folders, monkeypatch):
    folder = folders.cache / "binaries"
    folder.mkdir(parents=True)
    for name, age in (("old", 2000), ("recent", 1000)):
        (folder / f"{name}.zip").write_bytes(bytes(600_000))
        os.utime(folder / f"{name}.zip", (time.time() - age,) * 2)
    monkeypatch.setattr(binaries, "MOST_BYTES", 1_000_000)
    doubles(tune="off")
    names = [path.stem for path in folder.iterdir()]
    assert len(names) == 2 and "recent" in names and "old" not in names


def test_the_repositorys_own_entries_are_valid_and_from_real_devices():
    for path in store.record_paths(Path(__file__).parents[2] / "tuning_cache"):
        assert store.read(path).entries and "stand-in" not in path.parent.name
