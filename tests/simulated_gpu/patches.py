"""What torch's Python functions must say and do for the tensors of `device.py` to pass for a GPU's."""

import contextlib
import functools
from types import SimpleNamespace

import torch
from torch import Tensor
from torch.utils._device import _device_constructors
from torch.utils._python_dispatch import _disable_current_modes

from simulated_gpu.device import DEVICE, GARBAGE, HOST, Graph, capturing, place_of, put, state, wait

CUDA, MEMORY = torch.device("cuda", 0), 4 << 30
PROCESSORS = 6  # Few rows then fill the device, and a few more make its blocks take turns.
FACTORIES = "arange as_tensor empty eye full linspace logspace ones rand randint randn randperm tensor zeros"
FACTORIES += " empty_like full_like ones_like rand_like randint_like randn_like zeros_like sparse_coo_tensor"


def place_named(device):
    return DEVICE if isinstance(device, int) or torch.device(device).type == "cuda" else HOST


def patch(owner, name):
    """The decorated function replaces the attribute, and gets the original first."""

    def install(function):
        original = getattr(owner, name)

        @functools.wraps(original)
        def replacement(*arguments, **options):
            return function(original, *arguments, **options)

        setattr(owner, name, replacement)

    return install


def made(original, *arguments, device=None, **options):
    """A factory's tensor: on the device that is named, or else beside the tensor that it is made like."""
    like = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
    if original.__name__ == "as_tensor" and like is not None:
        return like.to(like.device if device is None else device, options.get("dtype"))
    if device is not None and place_named(device) == HOST:
        return put(original(*arguments, device=device, **options), HOST)
    place = DEVICE if device is not None else HOST if like is None else place_of(like)
    if place == DEVICE and options.get("generator"):
        raise RuntimeError("a generator on the CPU cannot fill a tensor on cuda:0")
    if place == DEVICE and original.__name__ in ("tensor", "as_tensor", "new_tensor"):
        wait("an upload")
    return put(original(*arguments, **options), place)


class Moved(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, place):
        ctx.place = place_of(tensor)
        wait("a copy between the devices")
        return put(tensor.clone(), place)

    @staticmethod
    def backward(ctx, gradient):
        return Moved.apply(gradient, ctx.place), None


def moved(original, tensor, *arguments, copy=False, **options):
    if arguments and isinstance(arguments[0], Tensor):
        device, dtype = arguments[0].device, arguments[0].dtype
    else:
        device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
    if device is not None and device.type == "meta":
        return original(tensor, *arguments, **options)
    tensor = original(tensor, dtype or tensor.dtype, copy=copy, memory_format=options.get("memory_format"))
    stays = device is None or place_named(device) == place_of(tensor)
    return tensor if stays else Moved.apply(tensor, place_named(device))


def as_array(original, tensor, force=False):
    if tensor.is_cuda and not force:
        raise TypeError("can't convert cuda:0 device type tensor to numpy")
    with _disable_current_modes():
        return original(tensor.detach().cpu() if force else tensor, force=force)


def as_list(original, tensor):
    if tensor.is_cuda:
        wait("tolist")
    with _disable_current_modes():
        return original(tensor)


def copied(original, tensor, memo):
    with _disable_current_modes():
        return put(original(tensor, memo), place_of(tensor))


def autocast_on_cpu(original, context, device_type, *arguments, **options):
    original(context, "cpu", *arguments, **options)


def new_storage(cls, *arguments, device=None, **options):
    storage = torch._C.StorageBase.__new__(cls, *arguments, **options)
    if device is not None and place_named(device) == DEVICE:
        storage.fill_(GARBAGE).place = DEVICE
    return storage


class Stream:
    def wait_stream(self, other):
        """All work is done at once."""


def patch_tensors():
    real_device = Tensor.device
    Tensor.is_cuda = property(lambda tensor: place_of(tensor) == DEVICE)
    Tensor.device = property(lambda tensor: CUDA if tensor.is_cuda else real_device.__get__(tensor))
    Tensor.is_cpu = property(lambda tensor: tensor.device.type == "cpu")
    Tensor.get_device = lambda tensor: 0 if tensor.is_cuda else -1
    Tensor.cuda, Tensor.cpu = lambda tensor, *_, **__: tensor.to(CUDA), lambda tensor: tensor.to("cpu")
    for name, function in {"to": moved, "numpy": as_array, "tolist": as_list, "__deepcopy__": copied}.items():
        patch(Tensor, name)(function)
    _device_constructors()  # `with torch.device("meta")` remembers the originals.
    for name in FACTORIES.split():
        patch(torch, name)(made)
    for name in ("empty", "full", "ones", "tensor", "zeros"):
        patch(Tensor, f"new_{name}")(made)
    patch(torch.autocast, "__init__")(autocast_on_cpu)
    torch.UntypedStorage.__new__ = new_storage


def patch_cuda():
    properties = SimpleNamespace(multi_processor_count=PROCESSORS, total_memory=MEMORY, major=9, minor=0)
    constants = {"is_available": True, "device_count": 1, "current_device": 0, "_lazy_init": None}
    constants |= {"get_device_properties": properties, "get_device_capability": (9, 0), "synchronize": None}
    constants |= {"current_stream": Stream(), "mem_get_info": (MEMORY, MEMORY)}
    constants |= {"set_device": None, "get_device_name": "a simulated GPU", "empty_cache": None}
    for name, value in constants.items():
        setattr(torch.cuda, name, lambda *_, value=value, **__: value)
    torch.cuda.stream, torch.cuda.graph, torch.cuda.CUDAGraph = contextlib.nullcontext, capturing, Graph
    torch.cuda.Stream = Stream
    torch.cuda.set_sync_debug_mode = lambda mode: setattr(state, "forbids_waits", mode == "error")
    torch.cuda.is_current_stream_capturing = lambda: state.graph is not None
    torch.cuda.get_rng_state = torch.cuda.random.get_rng_state = lambda *_: torch.get_rng_state()
    torch.cuda.set_rng_state = lambda *_: None
