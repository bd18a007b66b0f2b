"""The stand-in device, and what can be known of GPUs without one."""

import contextlib
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks import gpu_check
from pyro_amp import SVI, AmpTraceELBO, optim
from pyro_amp._internal import accelerator, random_state
from pyro_amp.jit.backends import cuda_graphs
from pyro_amp.jit.backends.builder import FxBuilder
from pyro_amp.jit.backends.inductor import compiler
from pyro_amp.jit.backends.inductor.rewrites import rewritten
from pyro_amp.jit.graph import Operation, Value
from pyro_amp.jit.refusal import Refusal
from pyro_amp.precision import devices, policy
from tests.helpers import assert_matches_stock, exhaustive, run_python
from tests.zoo import ZOO

aten = torch.ops.aten


@pytest.mark.slow
@pytest.mark.parametrize(
    "selection",
    [
        "tests/devices/test_on_a_gpu.py tests/devices/test_cuda_rules.py",
        exhaustive("tests/devices/test_on_a_gpu.py --exhaustive -m exhaustive"),
    ],
)
def test_on_the_stand_in(selection):
    report = run_python("-m", "pytest", "-q", "--tb=short", "--stand-in", *selection.split())
    assert " passed" in report and "skipped" not in report


def test_the_check_leaves_out_files_whose_packages_are_missing(monkeypatch):
    monkeypatch.setattr(gpu_check.importlib.util, "find_spec", lambda name: name != "scipy" or None)
    given = gpu_check.parts("cuda")[1].arguments
    assert "tests/objectives/test_elbo.py" in given
    assert "tests/train/test_minibatches.py" not in given


@pytest.mark.slow
def test_the_check_says_that_there_is_no_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert not gpu_check._can_start("cuda", 120, (told := []).append)
    assert "no usable GPU" in told[-1]


def test_a_failed_capture_leaves_the_callers_stream_current(monkeypatch):
    cuda = mock.MagicMock(current="the caller's")

    @contextlib.contextmanager
    def stream(side):
        with mock.patch.object(cuda, "current", side):
            yield

    @contextlib.contextmanager
    def graph(graph, pool, side, mode):  # torch's ends the capture before it leaves the stream.
        cuda.current = side
        yield
        raise RuntimeError("capture invalidated")

    cuda.stream, cuda.graph = stream, graph
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="invalidated"):
        patch.setattr(torch, "cuda", cuda)
        patch.setattr(cuda_graphs, "_side_stream", cuda.Stream)
        cuda_graphs._capture_on_cuda(list, torch.device("cuda", 0))
    assert cuda.current == "the caller's"


def test_a_cpu_model_leaves_a_visible_gpu_alone(monkeypatch):
    def unusable(*args):
        raise RuntimeError("CUDA driver initialization failed")

    monkeypatch.setattr(accelerator, "_built_for", lambda: ("cuda", torch.cuda))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for name in "_lazy_init", "get_device_capability", "get_rng_state":
        monkeypatch.setattr(torch.cuda, name, unusable)
    devices._a_gpu_wants_float16.cache_clear()
    case = ZOO["point_mass"]()
    for compile in False, "strict":
        assert_matches_stock(AmpTraceELBO(compile=compile), case.model, case.guide, *case.args)


def test_updating_a_cpu_model_does_not_start_cuda(monkeypatch):
    accelerator.in_use()  # Remembers the real answer.
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", starts_cuda := mock.Mock())
    starts_cuda.return_value.is_capturing.return_value = False
    case = ZOO["point_mass"]()
    SVI(case.model, case.guide, optim.Adam({}), AmpTraceELBO()).step(*case.args)
    starts_cuda.assert_not_called()


def test_float16_is_not_picked_by_a_pass_without_a_loss_scale(monkeypatch):
    monkeypatch.setattr(policy, "fast_dtype", lambda device: torch.float16)
    for is_allowed in False, True:
        with policy.Policy(None, may_pick_float16=is_allowed) as used:
            torch.nn.Linear(64, 64)(torch.ones(64, 64))
        assert used.used_float16 is is_allowed


def test_every_gpus_random_state_is_kept(monkeypatch):
    states, current = [torch.tensor(10), torch.tensor(11), torch.tensor(12)], 1
    cuda = SimpleNamespace(
        device_count=states.__len__,
        current_device=lambda: current,
        get_rng_state=lambda index=None: states[current if index is None else index],
        set_rng_state=lambda s, index=None: states.__setitem__(
            current if index is None else index, s
        ),
    )
    with monkeypatch.context() as patch:
        patch.setattr(accelerator, "_built_for", lambda: ("cuda", cuda))
        patch.setattr(torch, "cuda", cuda)
        saved = random_state.torch_state()
        states[:] = 0, 0, 0
        random_state.set_torch_state(saved)
        assert states == [10, 11, 12]
        states[:], current = [0], 0  # A smaller machine goes on with the stream that was in use.
        random_state.set_torch_state(saved)
        assert states == [11]


def rewrite(func, device, *options, shape=(256, 256)):
    x = Value(1, 1, 0, (256, 256), (256, 1), torch.float32, torch.device(device))
    result = Value(2, 2, 0, shape, torch.empty(shape).stride(), x.dtype, x.device)
    builder = FxBuilder([x], x.device)
    found = rewritten(builder, Operation(func, (x, *options), {}, result), set())
    return found, {node.target for node in builder.graph.nodes}


def test_digamma_becomes_arithmetic_for_triton():
    assert aten.digamma.default not in rewrite(aten.digamma.default, "cuda")[1]
    assert aten.lgamma.default in rewrite(aten.lgamma.default, "cuda")[1]


@pytest.mark.parametrize("precision", ["ieee", "bf16"])
def test_the_newer_precision_settings_are_understood(precision, request):
    for place, value in (torch.backends.cuda, "tf32"), (torch.backends.mkldnn, precision):
        undo = partial(setattr, place.matmul, "fp32_precision", place.matmul.fp32_precision)
        request.addfinalizer(undo)
        place.matmul.fp32_precision = value
    _, used = rewrite(aten.sum.dim_IntList, "cpu", [0], shape=(256,))
    assert ("mm" in used) == (precision == "ieee")


@pytest.mark.parametrize(
    "message, cause",
    [
        ("Cannot find a working triton installation.", "Triton failed"),
        ("Failed to find C compiler. Please specify via CC environment variable.", "Triton failed"),
        ("No working C++ compiler found", "no working C\\+\\+ compiler"),
    ],
)
def test_a_failure_of_triton_is_named(message, cause, monkeypatch):
    def fail(*args):
        raise RuntimeError(message)

    monkeypatch.setattr(compiler, "compile_graph", fail)
    monkeypatch.setattr(compiler, "options", lambda inputs: {})
    with pytest.raises(Refusal, match=cause):
        compiler._compile(None, [])


@pytest.mark.parametrize("has_it, dtype", [(True, torch.bfloat16), (False, torch.float32)])
def test_an_arm_cpu_is_asked_by_the_name_that_torch_documents(has_it, dtype, monkeypatch):
    assert " bf16," in torch.cpu.get_capabilities.__doc__.partition("ARM64")[2]
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"bf16": has_it})
    monkeypatch.setattr(devices, "cpu_has_bfloat16", bool)
    monkeypatch.setattr(devices.sys, "platform", "linux")
    assert devices.fast_dtype.__wrapped__(torch.device("cpu")) is dtype
