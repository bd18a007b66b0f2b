"""A device that computes on the CPU, and is as strict as a GPU. `install` cannot be undone.

It refuses mixed devices, has its own generator and backward thread, counts the host's waits, and
notes the inputs on which a CUDA kernel would end the process. It also has the quirks of CUDA, cuDNN
and Inductor that test_cuda_rules.py tests.
"""

import contextlib
import types
import warnings
from functools import partial

import torch
from torch import Tensor, nn
from torch._decomp import decomposition_table
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from pyro_amp._internal.nested import find, map_tensors

aten = torch.ops.aten
NAME = "standin"
waits, asserts = [], []  # The names of operators.
limits = types.SimpleNamespace(has_float64=True, tape=None)
_generator = torch.Generator()
_cudnn = types.SimpleNamespace(random_state=None)
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_LAYOUT_ONLY = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "is_set_to"}
_COMPOSITES = {"convolution", "convolution_backward", "_to_copy", "copy_", "_linalg_check_errors"}
_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_TAKE_SCALARS = {"fill_", "masked_fill_", "index_fill_", "where", *_INDEXING}
_ASSERTING = {"bernoulli", "bernoulli_", "multinomial", "poisson", "binary_cross_entropy"}
_ASSERTING |= {"gather", "index_select", "index_add", "index_add_", "scatter", "scatter_add"}
_ASSERTING |= {"take", "nll_loss_forward", "_assert_async", "index_reduce", *_INDEXING}
_ASSERTING |= {"_embedding_bag", "_embedding_bag_forward_only", "embedding_renorm_"}
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "_linalg_check_errors"}


class MixedDevices(Exception):
    """Not a `RuntimeError`, so that no fallback hides it."""


def _is_here(value):
    return not value.is_cpu


def _point(tensor, storage, like):
    layout = like.storage_offset(), like.shape, like.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, storage, *layout)
    return tensor


def _on_host(value):
    if not _is_here(value):
        return value
    memory = getattr(value.untyped_storage(), "memory", None) or torch.UntypedStorage(0)
    return _point(torch.empty(0, dtype=value.dtype, device="cpu"), memory, value)


def _storage_at(memory):
    where = memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    storage = torch._C._construct_storage_from_data_pointer(*where)
    storage.memory = memory
    storage.clone = lambda: _storage_at(memory.clone())  # The device has no allocator.
    return storage


def _on_device(host, tensor=None):
    if host.dtype is torch.float64 and not limits.has_float64:
        raise TypeError("This device has no float64.")
    blank = torch._C._acc.create_empty_tensor((0,), host.dtype) if tensor is None else tensor
    return _point(blank, _storage_at(host.untyped_storage()), host)


def _is_a_masked_fill(indices, value, accumulate=False):
    is_one_mask = len(indices) == 1 and indices[0].dtype is torch.bool and _is_here(indices[0])
    return is_one_mask and value.is_cpu and value.numel() == 1 and not accumulate


def _reasons_to_wait(func, name, args, kwargs):
    if name in _COPIES:
        target = args[0].device if name == "copy_" else kwargs.get("device") or args[0].device
        source = args[name == "copy_"].device
        is_async = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        return source.type != target.type and (target.type == "cpu" or not is_async)
    if name in _INDEXING:
        indices = [index for index in args[1] if index is not None]
        if name != "index" and _is_a_masked_fill(indices, *args[2:4]):
            return False
        return any(index.is_cpu or index.dtype is torch.bool for index in indices)
    if name in ("masked_fill_", "index_fill_"):  # They read their number on the host.
        return isinstance(args[-1], Tensor) and _is_here(args[-1])
    return name in _WAITING or (name == "normal" and isinstance(args[1], Tensor))


def _refuse_mixing(func, name, args, strangers):
    if name in _COPIES:
        return
    if name in _INDEXING:
        strangers = [t for t in strangers if not any(t is index for index in args[1])]
    takes_scalars = torch.Tag.pointwise in func.tags or name in _TAKE_SCALARS
    is_written = name.endswith("_") and any(t is args[0] for t in strangers)
    if is_written or any(t.dim() or not takes_scalars for t in strangers):
        raise MixedDevices(f"{func} was given tensors on the CPU and on the device.")


def _check_as_float32(tensors, found, scale):
    torch._amp_foreach_non_finite_check_and_unscale_([t.float() for t in tensors], found, scale)


def _dropout(x, p, train):
    """CUDA's kernel deals its noise otherwise to an input that it cannot read in vectors."""
    is_dense = torch.empty_like(x).stride() == x.stride()
    if is_dense and x.data_ptr() % 16 == 0:
        return aten.native_dropout(x, p, train)
    scaled, mask = (t.roll(1) for t in aten.native_dropout(torch.ones_like(x), p, train))
    return torch.empty_like(x).copy_(x * scaled), torch.empty_like(x, dtype=bool).copy_(mask)


_QUIRKS = {
    aten._amp_foreach_non_finite_check_and_unscale_.default: _check_as_float32,
    aten.native_dropout.default: _dropout,
}


def _compute(func, name, args, kwargs):
    is_random = torch.Tag.nondeterministic_seeded in func.tags
    if is_random:
        outer = torch.get_rng_state()
        torch.set_rng_state(_generator.get_state())
    try:
        return _QUIRKS.get(func, func)(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        if name in _ASSERTING and "shape mismatch" not in str(error):  # The host checks shapes.
            asserts.append(name)
        raise
    finally:
        if is_random:
            _generator.set_state(torch.get_rng_state())
            torch.set_rng_state(outer)


def _with_numbers_wrapped(func, name, args):
    """A number that torch had made a tensor arrives bare, and few operators take it so."""
    if name.rstrip("_") in ("add", "sub", "mul", "div", "copy"):
        return args
    like = next((arg for arg in args if isinstance(arg, Tensor)), 0)
    return [
        torch.tensor(arg, dtype=torch.result_type(like, arg), device="cpu")
        if isinstance(arg, int | float) and str(declared.type) == "Tensor"
        else arg
        for arg, declared in zip(args, func._schema.arguments)
    ]


def _kernel(func, name, *args, **kwargs):
    if name in _LAYOUT_ONLY or name == "set_":
        return func.redispatch(_CPU, *args, **kwargs)
    with torch._C.DisableTorchFunction():
        given = find(Tensor, (args, *kwargs.values()))
        if strangers := [tensor for tensor in given if not _is_here(tensor)]:
            _refuse_mixing(func, name, args, strangers)
        if is_waiting := _reasons_to_wait(func, name, args, kwargs):
            waits.append(name)
        if name.startswith("_fused_adam") and args[5][0].dtype is not torch.float32:
            raise TypeError("CUDA's kernel would read these step counts as float32.")
        twins = {id(tensor): _on_host(tensor) for tensor in given}
        twin_of = partial(map_tensors, lambda tensor: twins[id(tensor)])
        options = {key: "cpu" if key == "device" else twin_of(v) for key, v in kwargs.items()}
        host = _with_numbers_wrapped(func, name, twin_of(args)), options
        result = _compute(func, name, *host)
        if limits.tape is not None:
            if is_waiting or strangers:
                raise RuntimeError(f"{func} involves the host, and cannot be captured.")
            limits.tape.append((func, name, *host, result))
        if name == "_to_copy" and not _stays(args[0], kwargs):
            return result
        originals = {id(twins[id(tensor)]): tensor for tensor in given}

        def back(leaf):
            if (original := originals.get(id(leaf))) is None:
                return _on_device(leaf)
            is_resized = (leaf.shape, leaf.stride()) != (original.shape, original.stride())
            return _on_device(leaf, original) if is_resized else original

        return map_tensors(back, result)


def _stays(tensor, options):
    return (options.get("device") or tensor.device).type == NAME


def _are_dense(*tensors):
    return all(tensor.layout is torch.strided for tensor in tensors)


def capture(function, device):
    """Like a CUDA graph: the kernels are noted with their addresses, and Python runs no more."""
    limits.tape = tape = []
    try:
        outputs = function()
    finally:
        limits.tape = None

    def replay():
        for func, name, args, kwargs, result in tape:
            fresh = _compute(func, name, args, kwargs)
            for old, new in zip(find(Tensor, [result]), find(Tensor, [fresh])):
                if old is not new:
                    old.copy_(new)

    return replay, outputs


def compile_graph(module, inputs, options):
    """Like Inductor on a GPU, except that it refuses the copies that would race there."""
    for node in module.graph.nodes:
        is_copy = node.target is aten.copy_.default
        if node.kwargs.get("non_blocking") or (is_copy and any(node.args[2:])):
            raise RuntimeError("The pinned source of this copy may be reused while it is read.")
        if node.target is aten.mm.default:
            warnings.warn("TensorFloat32 is available but not enabled.", stacklevel=1)
    return module.forward


def _in_cudnns_order(weights):
    return sorted(weights, key=lambda weight: -weight.dim())


def _flatten_parameters(module):
    weights = module._flat_weights
    if all(isinstance(weight, Tensor) and _is_here(weight) for weight in weights):
        weights = _in_cudnns_order(weights)
        room_for_biases = weights[0].new_zeros(0 if module.bias else sum(map(len, weights)))
        parts = [*(weight.detach().flatten() for weight in weights), room_for_biases]
        for weight, part in zip(weights, torch.cat(parts).split(list(map(len, parts)))):
            weight.data = part.view(weight.shape)


def _is_flat(weights):
    weights, end = _in_cudnns_order(weights), 0
    storage = weights[0].untyped_storage()
    for weight in weights:
        if weight.untyped_storage() is not storage or weight.storage_offset() != end:
            return False
        end += weight.numel()
    end += sum(map(len, weights)) if weights[-1].dim() == 2 else 0
    return storage.nbytes() >= end * weights[0].element_size()


def _by_layers(func, x, hidden, weights, has_biases, layers, dropout, train, two_way, batch_first):
    """torch's decomposition, which by itself leaves out the dropout."""
    x, each, states = x.transpose(0, 1) if batch_first else x, len(weights) // layers, []
    for i in range(layers):
        start = map_tensors(lambda h, i=i: h.chunk(layers)[i], hidden)
        own, x = weights[i * each : (i + 1) * each], torch.dropout(x, dropout, train and i > 0)
        x, *state = decomposition_table[func](
            x, start, own, has_biases, 1, 0, train, two_way, False
        )
        states.append(state)
    return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*states))


def _recurrent(func, x, hidden, weights, has_biases, layers, dropout, train, *rest):
    """cuDNN wants one buffer of weights, and draws from a state that no generator shows."""
    run = partial(_by_layers, func, x, hidden, weights, has_biases, layers, dropout, train)
    if torch.backends.cudnn.enabled and not _is_flat(weights):
        warnings.warn("RNN weights are not one contiguous chunk of memory.", stacklevel=1)
    if not (torch.backends.cudnn.enabled and train and dropout):
        return run(*rest)
    if _cudnn.random_state is None:
        seed = torch.randint(2**62, (), generator=_generator, device="cpu")
        _cudnn.random_state = torch.Generator().manual_seed(int(seed)).get_state()
    outer = _generator.get_state()
    _generator.set_state(_cudnn.random_state)
    try:
        return run(*rest)
    finally:
        _cudnn.random_state = _generator.get_state()
        _generator.set_state(outer)


def _set_generator(setter, value):
    setter(value)
    _cudnn.random_state = None  # It is seeded anew at its next use.


def install():
    globals()["__name__"] = f"torch.{NAME}"  # Or the compiler would watch this as a user's code.
    module = types.ModuleType(NAME)
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,
        device=contextlib.nullcontext,
        _is_in_bad_fork=lambda: False,
        current_device=lambda: 0,
        device_count=lambda: 1,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        manual_seed_all=lambda seed: _set_generator(_generator.manual_seed, seed + 1),
        get_rng_state=lambda device=0: _generator.get_state(),
        set_rng_state=lambda state, device=0: _set_generator(_generator.set_state, state),
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    module.library = library = torch.library.Library("aten", "IMPL")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for full_name in torch._C._dispatch_get_all_op_names():
        space, _, short = full_name.partition("::")
        name, _, overload = short.partition(".")
        is_ours = space == "aten" and (has_kernel(full_name, "CPU") or name in _COMPOSITES)
        if is_ours and not has_kernel(full_name, "CompositeImplicitAutograd"):
            func = getattr(getattr(aten, name), overload or "default")
            library.impl(short, partial(_kernel, func, name), "PrivateUse1")
    for layer in (aten.lstm.input, aten.gru.input):  # torch expects fused cells of a device.
        library.impl(layer, partial(_recurrent, layer), "AutogradPrivateUse1")
    nn.RNNBase.flatten_parameters = _flatten_parameters
    # So that `.data` may move a tensor between the CPU and here, as it may for CUDA.
    library.impl("_has_compatible_shallow_copy_type", _are_dense, "AutogradPrivateUse1")
    library.impl("_has_compatible_shallow_copy_type", _are_dense, "PrivateUse1")
    return torch.device(NAME, 0)
