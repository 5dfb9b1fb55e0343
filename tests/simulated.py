"""An accelerator for machines that have none.

Its tensors hold real numbers, which the CPU computes. It refuses what CUDA refuses, operations that
mix devices, and what Apple's MPS refuses, float64. Lightning takes it for a Mac's GPU, and so picks
it by default. torch cannot unregister a device, so `install` belongs in a process of its own.
"""

import copy
import types

import torch
from lightning.fabric import accelerators as fabric
from lightning.pytorch.accelerators import MPSAccelerator
from torch.utils import _pytree, backend_registration

NAME = "simulated"
aten = torch.ops.aten
COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
COPIES = (aten.copy_, aten._to_copy, aten._foreach_copy_)
INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
FILLS = (aten.fill_, aten.masked_fill_, aten.masked_fill, aten.index_fill_)
FACTORIES = ("empty", "empty_strided", "arange", "eye", "linspace", "randperm", "triu_indices")
state = types.SimpleNamespace(float64=False, operations=set())
"""Whether the device has float64, as CUDA does, and what it has run."""


class Held(torch.Tensor):
    """A tensor on the device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, values):
        if values.dtype == torch.float64 and not state.float64:
            raise TypeError("This device has no float64.")
        # A view is an inference tensor only if its base is one.
        with torch.inference_mode(values.is_inference()):
            held = cls._make_wrapper_subclass(
                cls,
                values.shape,
                values.stride(),
                values.storage_offset(),
                dtype=values.dtype,
                device=torch.device(NAME, 0),
            )
        held.numbers = values
        return held

    @classmethod
    def __torch_dispatch__(cls, operation, kinds, args=(), kwargs=None):
        return _run(operation, *args, **kwargs or {})

    def __repr__(self):
        return f"Held({self.numbers})"

    def __reduce_ex__(self, protocol):
        return self.numbers.__reduce_ex__(protocol)

    def __deepcopy__(self, memo):
        made = Held(copy.deepcopy(self.numbers, memo)).requires_grad_(self.requires_grad)
        made._is_param = isinstance(self, torch.nn.Parameter)
        return made

    def tolist(self):
        return self.numbers.tolist()

    def new_tensor(self, data, dtype=None):
        return torch.tensor(data, dtype=dtype or self.dtype).to(self.device)


def _check_devices(operation, args, kwargs):
    family = operation.overloadpacket
    if family in COPIES:
        return
    if family in INDEXING:
        if not isinstance(args[0], Held):
            raise RuntimeError(f"{operation}: a tensor on the CPU has indices on the device.")
        args = args[2:]
    takes_scalars = torch.Tag.pointwise in operation.tags or family in (*INDEXING, *FILLS)
    writes_first = operation._schema.is_mutable and family not in INDEXING
    for at, value in enumerate(_pytree.tree_leaves((args, kwargs))):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"{operation}: the generator is the CPU's.")
        if isinstance(value, torch.Tensor) and not isinstance(value, Held):
            scalar = value.ndim == 0 and (takes_scalars or "_foreach" in family.__name__)
            if not scalar or (writes_first and at == 0):
                raise RuntimeError(f"{operation}: expected all tensors to be on the same device.")


def _run(operation, *args, **kwargs):
    # In inference mode, operations arrive before they have been taken apart.
    if torch._C._dispatch_has_kernel_for_dispatch_key(operation.name(), COMPOSITE):
        return operation._op_dk(COMPOSITE, *args, **kwargs)
    _check_devices(operation, args, kwargs)
    state.operations.add(operation)
    given = {}

    def unwrap(tensor):
        values = tensor.numbers if isinstance(tensor, Held) else tensor
        given[id(values)] = tensor
        return values

    def wrap(values):
        tensor = given.get(id(values))
        if tensor is None:
            return Held(values)
        if (tensor.shape, tensor.stride()) != (values.shape, values.stride()):
            with torch.no_grad():
                tensor.data = Held(values)
        return tensor

    args, kwargs = _pytree.tree_map_only(torch.Tensor, unwrap, (args, kwargs))
    target = kwargs.get("device")
    found = operation(*args, **kwargs | ({"device": torch.device("cpu")} if target else {}))
    if target and target.type == "cpu":
        return found
    return _pytree.tree_map_only(torch.Tensor, wrap, found)


def _copy_from(source, target, non_blocking=False):
    """`torch.tensor(..., device=...)` goes round `__torch_dispatch__`."""
    target.numbers.copy_(source)
    return target


def _swap(a, b):
    """Unlike torch's own, it does not mind that a graph still holds the parameter."""
    a.__class__, b.__class__ = b.__class__, a.__class__
    a.__dict__, b.__dict__ = b.__dict__, a.__dict__
    torch._C._swap_tensor_impl(a, b)


class _Backend(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, new, device=None):
        torch.set_rng_state(new)


def install():
    """Register the device, for the rest of this process."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    state.kernels = torch.library.Library("aten", "IMPL")
    state.kernels.impl("_copy_from", _copy_from, "PrivateUse1")
    for family in (getattr(aten, name) for name in FACTORIES):
        for operation in (getattr(family, name) for name in family.overloads()):
            if any(argument.name == "device" for argument in operation._schema.arguments):
                kernel = lambda *args, _own=operation, **kwargs: _run(_own, *args, **kwargs)  # noqa: E731
                state.kernels.impl(operation, kernel, "PrivateUse1")
    # As on a real device, a parameter that moves stays the same object.
    torch.__future__.set_swap_module_params_on_conversion(True)
    torch.utils.swap_tensors = _swap
    torch.autograd.set_multithreading_enabled(False)
    MPSAccelerator.is_available = fabric.MPSAccelerator.is_available = staticmethod(lambda: True)
    MPSAccelerator.parse_devices = staticmethod(lambda devices: [0])
    MPSAccelerator.get_parallel_devices = staticmethod(lambda devices: [torch.device(NAME, 0)])
    MPSAccelerator.setup_device = lambda self, device: None
