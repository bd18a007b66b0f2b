"""Finding a compiler, and the cache of what it built."""

import os
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from pyro_amp.jit import Jit
from pyro_amp.jit.backends import c
from pyro_amp.jit.backends.c import C, cache, library, linker
from pyro_amp.jit.refusal import Refusal
from tests.jit.backends.graphs import record


class Setting:
    """A cache of its own, and a compiler that counts its runs."""

    def __init__(self, folder, monkeypatch):
        self._log, compiler = folder / "log", folder / "my cc"
        self._log.touch()
        compiler.write_text(f'#!/bin/sh\necho >> "{self._log}"\nexec {shutil.which("cc")} "$@"\n')
        compiler.chmod(0o700)
        self.compiler = compiler
        self.cache = folder / "cache" / "kernels"
        self._monkeypatch = monkeypatch
        monkeypatch.setenv("CC", f'"{compiler}"')
        monkeypatch.setenv("PYRO_AMP_CACHE_DIR", str(self.cache.parent))

    def answer(self, number=7, in_new_process=True):
        if in_new_process:
            self._monkeypatch.setattr(library, "_loaded", {})
        part = library.Part(f"answer {number}", f"int answer(void) {{ return {number}; }}")
        return library.load([part])[part.name].answer()

    def use_script(self, commands):
        self.compiler.write_text(f"#!/bin/sh\n{commands}\n")

    @property
    def libraries(self):
        return list(self.cache.glob("*.so"))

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
    (path,) = setting.libraries
    content = path.read_bytes()
    path.write_bytes(content[: len(content) // 2])
    assert (setting.answer(), setting.answer(), setting.builds) == (7, 7, 2)


def test_a_folder_that_others_can_write_to_is_not_used(setting):
    setting.answer()
    setting.cache.chmod(0o777)
    assert (setting.answer(), setting.answer(8), setting.builds) == (7, 8, 3)
    assert len(setting.libraries) == 1


def test_it_works_with_no_usable_folder(setting):
    setting.cache.parent.write_text("a file is in the way")
    assert setting.answer() == 7


def test_the_files_used_longest_ago_are_dropped(setting, monkeypatch):
    setting.answer(1)
    (first,) = setting.libraries
    monkeypatch.setattr(cache, "_LARGEST_BYTES", 2.5 * first.stat().st_size)
    for number in (2, 1, 3):
        setting.answer(number)
    assert first.exists() and len(setting.libraries) == 2
    assert len(list(setting.cache.iterdir())) == 4  # And a note of what each holds.


def test_builds_at_the_same_time_agree(setting):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(setting.answer, [5] * 4)) == [5] * 4
    builds = setting.builds
    assert (setting.answer(5), setting.builds) == (5, builds)


def test_a_second_build_replaces_no_file(setting, monkeypatch):
    setting.answer()
    before = {path: path.stat().st_ino for path in setting.libraries}
    monkeypatch.setattr(cache, "find", lambda *_: ())  # As when two processes start together.
    assert (setting.answer(), setting.builds) == (7, 2)
    assert {path: path.stat().st_ino for path in before} == before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_of_the_cache_is_mapped_so_any_may_be_deleted(setting):
    assert (setting.answer(), setting.answer(), setting.builds) == (7, 7, 1)
    assert str(setting.cache) not in Path("/proc/self/maps").read_text()


def test_a_kernel_is_built_once_whichever_graphs_need_it(setting, monkeypatch):
    x = torch.rand(5)

    def builds_after(function):
        monkeypatch.setattr(library, "_loaded", {})
        graph, inputs = record(function)
        torch.testing.assert_close(C.compile(graph).run(inputs), (0, function()))
        return setting.builds

    assert builds_after(lambda: [x.exp() + x, x.sum()]) == 1
    assert builds_after(lambda: [x.exp()]) == 1
    assert builds_after(lambda: [x.sin() * x]) == 2
    assert builds_after(lambda: [(x + x.sin()).sum()]) == 2


@pytest.mark.parametrize(
    "commands, is_transient",
    [
        ("kill -INT $$", True),
        ("sh -c 'kill -TERM $$'; exit $?", True),
        ("echo 'cc: fatal error: Killed signal terminated program cc1' >&2; exit 1", True),
        ("echo 'error: no such flag' >&2; exit 1", False),
    ],
)
def test_only_a_compiler_that_was_killed_is_worth_another_try(setting, commands, is_transient):
    setting.use_script(commands)
    with pytest.raises(Refusal) as raised:
        setting.answer()
    assert raised.value.is_transient is is_transient


@pytest.mark.parametrize("flag", ["-ffast-math", "-ffinite-math-only"])
def test_a_script_that_has_the_last_word_on_arithmetic_is_refused(setting, flag):
    setting.use_script(f'exec cc "$@" {flag}')
    with pytest.raises(Refusal, match="would change results"):
        C.compile(record(lambda: [torch.ones(3)])[0])


def test_without_a_compiler_the_extra_is_named(setting, monkeypatch, tmp_path):
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setitem(sys.modules, "ziglang", None)
    with pytest.raises(Refusal, match=r"pip install .pyro_amp\[compiler\]"):
        setting.answer()


def test_the_extra_is_found_where_there_is_no_other_compiler(setting, monkeypatch, tmp_path):
    (package := tmp_path / "ziglang").mkdir()
    (package / "__init__.py").touch()
    script = f'#!/bin/sh\nshift 2\nPATH="{os.environ["PATH"]}" exec "{setting.compiler}" "$@"\n'
    (package / "zig").write_text(script)
    (package / "zig").chmod(0o700)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delenv("CC")
    assert (setting.answer(), setting.builds) == (7, 0)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert (setting.answer(), setting.builds) == (7, 1)
    (tmp_path / "cc").write_text("#!/bin/sh\nexit 1\n")  # As on a Mac without Apple's tools.
    (tmp_path / "cc").chmod(0o700)
    assert (setting.answer(8), setting.builds) == (8, 2)


@pytest.mark.parametrize(
    "compiler, message",
    [("no-such-cc", "was not found. Install"), ("false", "failed"), ('"cc', "CC")],
)
def test_a_missing_or_broken_compiler_is_named(setting, monkeypatch, compiler, message):
    monkeypatch.setenv("CC", compiler)
    with pytest.raises(Refusal, match=message):
        setting.answer()


def short_and_long(dtype=torch.float32):
    """The same arithmetic on 3 numbers and on 100, which asks for scalar and for vector kernels."""
    odd = torch.tensor([0.0, -0.0, 1e-42, torch.inf, -torch.inf, torch.nan, 1.0], dtype=dtype)
    x, y = torch.randn(2, 100, dtype=dtype)
    x[:49], y[:49] = odd.repeat(7), odd.repeat_interleave(7)
    finite = torch.randn(100, dtype=dtype)

    def arithmetic(x, y, finite):
        exact = [x + y, x - 0.1, x * y, x / y, -x, x.where(x > y, y), ((x < y) | (x == 1)).to(x)]
        return [*exact, finite.exp(), finite.sum(), finite.abs().log(), finite.addcmul(x, y)]

    return lambda: [*arithmetic(x[:3], y[:3], finite[:3]), *arithmetic(x, y, finite)]


@pytest.fixture
def built_kernels(setting, monkeypatch):
    """The number of parts in each run of the compiler, on a machine that has built none."""
    counts, build = [], library.build
    monkeypatch.setattr(library, "_loaded", {})
    monkeypatch.setattr(library, "build", lambda *a: counts.append(len(a[1])) or build(*a))
    c._linked.cache_clear()
    return counts


def bits(tensors):
    return [tensor.nan_to_num(7.0, torch.inf, -torch.inf).numpy().tobytes() for tensor in tensors]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_small_vector_kernels_are_built_late_and_change_no_bit(built_kernels, dtype):
    function = short_and_long(dtype)
    graph, inputs = record(function)
    executable = C.compile(graph)
    early = executable.run(inputs)[1]
    torch.testing.assert_close(early, function(), equal_nan=True)
    executable.optimize(linker.MANY_RUNS - 1)
    assert len(built_kernels) == 1
    executable.optimize(linker.MANY_RUNS)
    assert len(built_kernels) == 2 and built_kernels[1] >= 7
    assert bits(executable.run(inputs)[1]) == bits(early)


def test_a_later_program_gets_those_kernels_at_once(built_kernels):
    graph, _ = record(short_and_long())
    first = C.compile(graph)
    first.optimize(linker.MANY_RUNS)
    c._linked.cache_clear()
    assert C.compile(graph)._program.operations == first._program.operations
    assert len(built_kernels) == 2


def test_a_kernel_that_is_put_off_may_have_the_source_of_one_that_is_not(built_kernels):
    short, middling, long = map(torch.randn, (3, 100, 1000))
    graph, inputs = record(lambda: [short * short, middling * middling, long**2])
    expected = [short**2, middling**2, long**2]
    torch.testing.assert_close(C.compile(graph).run(inputs)[1], expected)


def test_a_long_run_builds_them_by_itself(built_kernels, c_backend, monkeypatch):
    monkeypatch.setattr(linker, "MANY_RUNS", 100)
    x = torch.randn(100)
    jit = Jit(lambda x: (x[:3] + 2, x + 2), mode="strict")
    for _ in range(1100):
        jit(x)
    assert len(built_kernels) == 2


def test_a_run_goes_on_without_them_if_the_compiler_is_gone(built_kernels, setting):
    graph, inputs = record(short_and_long())
    executable = C.compile(graph)
    early = executable.run(inputs)[1]
    setting.compiler.unlink()
    executable.optimize(linker.MANY_RUNS)
    assert bits(executable.run(inputs)[1]) == bits(early)
