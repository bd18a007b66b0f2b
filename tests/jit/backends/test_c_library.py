"""Finding a compiler, and the cache of what it built."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from pyro_amp.jit.backends.c import library
from pyro_amp.jit.refusal import Refusal


class Setting:
    """A cache of its own, and a compiler that counts its runs."""

    def __init__(self, folder, monkeypatch):
        self._log, compiler = folder / "log", folder / "my cc"
        self._log.touch()
        compiler.write_text(f'#!/bin/sh\necho >> "{self._log}"\nexec {shutil.which("cc")} "$@"\n')
        compiler.chmod(0o700)
        self.cache = folder / "cache" / "kernels"
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("CC", f'"{compiler}"')
        monkeypatch.setenv("PYRO_AMP_CACHE_DIR", str(self.cache.parent))

    def answer(self, number=7, in_new_process=True):
        if in_new_process:
            self._monkeypatch.setattr(library, "_loaded", {})
        return library.load(f"int answer(void) {{ return {number}; }}").answer()

    @property
    def builds(self):
        return len(self._log.read_text())


@pytest.fixture
def setting(tmp_path, monkeypatch):
    return Setting(tmp_path, monkeypatch)


def test_a_warm_start_runs_no_compiler(setting):
    assert [setting.answer(), setting.answer(), setting.answer(8), setting.builds] == [7, 7, 8, 2]
    assert setting.cache.stat().st_mode & 0o077 == 0
    shutil.rmtree(setting.cache)
    assert (setting.answer(8, in_new_process=False), setting.builds) == (8, 2)


def test_other_flags_or_another_cpu_build_anew(setting, monkeypatch):
    setting.answer()
    monkeypatch.setenv("CC", os.environ["CC"] + " -g")
    setting.answer()
    monkeypatch.setattr(library, "instructions", lambda: (4, "-DANOTHER_CPU"))
    assert (setting.answer(), setting.builds) == (7, 3)


def test_a_cut_file_is_built_again(setting):
    setting.answer()
    (path,) = setting.cache.iterdir()
    content = path.read_bytes()
    path.unlink()  # This process has it mapped.
    path.write_bytes(content[: len(content) // 2])
    assert (setting.answer(), setting.answer(), setting.builds) == (7, 7, 2)


def test_a_folder_that_others_can_write_to_is_not_used(setting):
    setting.answer()
    setting.cache.chmod(0o777)
    assert (setting.answer(), setting.answer(8), setting.builds) == (7, 8, 3)
    assert len(list(setting.cache.iterdir())) == 1


def test_it_works_with_no_usable_folder(setting):
    setting.cache.parent.write_text("a file is in the way")
    assert setting.answer() == 7


def test_the_files_used_longest_ago_are_dropped(setting, monkeypatch):
    setting.answer(1)
    (first,) = setting.cache.iterdir()
    monkeypatch.setattr(library, "_LARGEST_CACHE_BYTES", 2.5 * first.stat().st_size)
    for number in (2, 1, 3):
        setting.answer(number)
    assert first.exists() and len(list(setting.cache.iterdir())) == 2


def test_builds_at_the_same_time_agree(setting):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(setting.answer, [5] * 4)) == [5] * 4
    assert {path.suffix for path in setting.cache.iterdir()} == {".so"}


@pytest.mark.parametrize(
    "compiler, message",
    [("no-such-cc", "was not found. Install"), ("false", "failed"), ('"cc', "CC")],
)
def test_a_missing_or_broken_compiler_is_named(setting, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(Refusal, match=message):
        setting.answer()
