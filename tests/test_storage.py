import os
from pathlib import Path

import numpy as np
import pytest
from buckets import mock_buckets

from ctmc_jax._base.storage import Format, atomic, scratch_files

THINGS = Format("things", 1)
KINDS = [(Format.save_json, Format.load_json), (Format.save_arrays, Format.load_arrays)]


def test_a_failed_write_leaves_the_old_file_and_no_litter(tmp_path):
    path = tmp_path / "kept.txt"
    path.write_text("old")
    with pytest.raises(KeyboardInterrupt), atomic(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("kept.txt", "old")]


def test_a_private_file_stays_private(tmp_path):
    (tmp_path / "file").touch(0o600)
    THINGS.save_json(tmp_path / "file", {})
    assert (tmp_path / "file").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(("save", "load"), KINDS)
def test_a_file_opens_only_as_its_own_format_and_version(tmp_path, save, load):
    path = tmp_path / "file"
    save(THINGS, path, {"x": [1, 2]})
    assert {key: list(value) for key, value in load(THINGS, path).items()} == {"x": [1, 2]}
    with pytest.raises(ValueError, match="is not a widgets file"):
        load(Format("widgets", 1), path)
    save(Format("things", 2), path, {})
    with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
        load(THINGS, path)
    path.write_bytes(b"\xff junk")
    with pytest.raises(ValueError, match="is not a things file"):
        load(THINGS, path)


@pytest.mark.skipif(not Path("/dev/fd").exists(), reason="Pipes have no paths here.")
def test_a_file_may_come_through_a_pipe():
    reading, writing = os.pipe()
    os.write(writing, b'{"format": "things", "version": 1, "x": 3}')
    os.close(writing)
    with os.fdopen(reading):
        assert THINGS.load_json(f"/dev/fd/{reading}") == {"x": 3}


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "x.npz", format="things", version=1, x=np.array([{}], object))
    with pytest.raises(ValueError, match="pickle"):
        THINGS.load_arrays(tmp_path / "x.npz")


@pytest.mark.parametrize(("save", "load"), KINDS)
def test_an_old_file_goes_through_each_later_upgrade_and_is_left_as_it_was(tmp_path, save, load):
    upgrades = {1: lambda old: {"x": old["x"] + 1}, 2: lambda old: {"x": old["x"] * 10}}
    for version, expected in ((1, 60), (2, 50), (3, 5)):
        save(Format("things", version), tmp_path / "file", {"x": 5})
        before = (tmp_path / "file").read_bytes()
        assert load(Format("things", 3, upgrades), tmp_path / "file") == {"x": expected}
        assert (tmp_path / "file").read_bytes() == before


def test_scratch_files_are_told_from_other_files(tmp_path):
    for name in ("a[1].json", ".a[1].backup01.json", ".b.0123abcd.json"):
        (tmp_path / name).touch()
    with atomic(tmp_path / "a[1].json") as scratch:
        scratch.touch()
        assert scratch_files(tmp_path / "a[1].json") == [scratch]


@pytest.mark.parametrize("spelling", [str, Path])
@pytest.mark.parametrize(("save", "load"), KINDS)
def test_a_file_in_a_bucket_makes_no_local_folder(tmp_path, monkeypatch, save, load, spelling):
    monkeypatch.chdir(tmp_path)
    mock_buckets(tmp_path / "cloud", monkeypatch)
    path = spelling("gs://bucket/file")
    for x in (1, 2):
        save(THINGS, path, {"x": x})
    with pytest.raises(KeyboardInterrupt), atomic(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert load(THINGS, path) == {"x": 2}
    assert [file.name for file in sorted(tmp_path.rglob("*"))] == ["cloud", "bucket", "file"]


@pytest.mark.parametrize("url", ["s3://host/x", Path("s3://host/x"), "hdfs://host/x", "file:///x"])
def test_other_urls_are_refused(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=r"starts with \w+://?, but must be a local path"):
        THINGS.save_json(url, {})
    assert not list(tmp_path.iterdir())
