"""What `save` and `load` do with each thing that a path can name."""

import errno
import os
import stat
from pathlib import Path

import pytest

import tensorspecs as ts

SPEC = ts.Binary(2)
TEXT = ts.to_json(SPEC) + "\n"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("as_path", [str, Path, os.fsencode])
def test_a_tilde_is_the_home_folder(as_path, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    ts.save(SPEC, as_path("~/spec.json"))
    assert os.listdir() == ["spec.json"]
    assert ts.load(as_path("~/spec.json")) == SPEC


@pytest.mark.parametrize(
    ("path", "codes"),
    [
        ("folder", [errno.EISDIR]),
        ("new/", [errno.EISDIR, errno.ENOENT]),
        ("file/", [errno.EISDIR, errno.ENOTDIR]),
        ("link_to_new_folder", [errno.EISDIR, errno.ENOENT]),
        ("new/.", [errno.ENOENT]),
        ("file/.", [errno.ENOTDIR]),
        ("new/../file", [errno.ENOENT]),
        ("", [errno.ENOENT]),
        ("loop", [errno.ELOOP]),
    ],
)
def test_a_path_that_the_system_refuses_changes_nothing(path, codes):
    Path("folder").mkdir()
    Path("file").write_text("old")
    os.symlink("loop", "loop")
    os.symlink("new/", "link_to_new_folder")
    with pytest.raises(OSError) as caught:
        ts.save(SPEC, path)
    assert caught.value.errno in codes
    assert caught.value.filename == path
    assert sorted(os.listdir()) == ["file", "folder", "link_to_new_folder", "loop"]
    assert Path("file").read_text() == "old"
    assert Path("loop").is_symlink()


def test_links_lead_to_a_file_that_is_not_there_yet():
    Path("runs").mkdir()
    Path("runs/latest").symlink_to("7")
    Path("link").symlink_to("runs/latest")
    ts.save(SPEC, "link")
    assert Path("link").is_symlink()
    assert Path("runs/7").read_text() == TEXT


@pytest.mark.skipif(os.geteuid() == 0, reason="root may write to any file")
def test_a_read_only_file_is_not_replaced():
    Path("file").write_text("old")
    Path("file").chmod(0o444)
    with pytest.raises(PermissionError):
        ts.save(SPEC, "file")
    assert Path("file").read_text() == "old"


def test_a_named_pipe_is_written_into():
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        ts.save(SPEC, "pipe")
        assert reader.read() == TEXT
    assert stat.S_ISFIFO(os.stat("pipe").st_mode)


def test_a_descriptor_is_appended_to():
    with open("log", "a") as log:
        print("before", file=log, flush=True)
        ts.save(SPEC, f"/dev/fd/{log.fileno()}")
        print("after", file=log)
    assert Path("log").read_text() == f"before\n{TEXT}after\n"
