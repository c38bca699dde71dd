"""The pretend GPU's tensors, and how an operation on them runs."""

import gc
import traceback
import weakref
from collections import Counter
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

aten = torch.ops.aten
GPU = torch.device("cuda", 0)
_PRODUCT = tuple(str(Path(__file__).parents[2] / package) for package in ("datastore", "hpc", "jobs"))
#: CUDA's allocator hands out multiples of this many bytes.
_GRANULE = 512
_COPIES = {aten.copy_.default, aten._to_copy.default}
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
#: Their result, or its shape, depends on values, so the host waits for those.
_WAITING = {
    aten._local_scalar_dense.default,
    aten.equal.default,
    aten.nonzero.default,
    aten.bincount.default,
    aten.masked_select.default,
    aten._unique2.default,
}
_CONVOLUTIONS = {aten.convolution.default, aten.convolution_backward.default}


class Card:
    """The one device's memory, and the host's waits for it."""

    def __init__(self):
        self.total = 80 * 10**9
        #: With this, tensors have shapes and no values, so that full sizes cost nothing. Whatever is read back is 1.
        self.shapes_only = False
        self.capturing = False
        self.live = self.peak = 0
        #: By the line of Eddyline that waited.
        self.syncs = Counter()
        #: Each pass of a convolution that ran, with cuDNN's precision for float32 at the time.
        self.convolutions = set()
        self._sizes = {}

    def sync(self, reason):
        assert not self.capturing, f"{reason} waits for the device while a CUDA graph is captured"
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_filename.startswith(_PRODUCT))
        frame = next(frames, None)
        self.syncs[f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno} {reason}" if frame else reason] += 1

    def allocate(self, storage):
        if id(storage) in self._sizes:
            return
        size = -(-storage.nbytes() // _GRANULE) * _GRANULE
        if self.live + size > self.total:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes on the pretend GPU.")
        self._sizes[id(storage)] = size
        self.live += size
        self.peak = max(self.peak, self.live)
        weakref.finalize(storage, self._free, id(storage))

    def _free(self, key):
        self.live -= self._sizes.pop(key)

    def start_afresh(self):
        """Counts from nothing, as a new process would. What earlier tests have left is no longer counted."""
        gc.collect()
        self._sizes = dict.fromkeys(self._sizes, 0)
        self.live = self.peak = 0
        self.syncs.clear()
        self.convolutions.clear()


card = Card()


class OnGpu(torch.Tensor):
    """A tensor that says it is on the GPU. Its `contents` are on the CPU, or are only a shape."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, contents):
        layout = {"strides": contents.stride(), "storage_offset": contents.storage_offset(), "dtype": contents.dtype}
        tensor = torch.Tensor._make_wrapper_subclass(cls, contents.shape, device=GPU, **layout)
        tensor.contents = contents
        card.allocate(contents.untyped_storage())
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, other):
        torch.Tensor.data.__set__(self, other)
        self.contents = other.contents

    def untyped_storage(self):
        return self.contents.untyped_storage()

    def tolist(self):
        return self.cpu().tolist()

    def __deepcopy__(self, memo):
        twin = memo[id(self)] = self.detach().clone().requires_grad_(self.requires_grad)
        twin._is_param = getattr(self, "_is_param", False)
        return twin

    def __repr__(self):
        return f"OnGpu({self.contents})"


class Factories(TorchDispatchMode):
    """Catches what makes a GPU tensor from nothing, or from CPU tensors alone."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})


def _run(operation, args, kwargs):
    kwargs = {name: value for name, value in kwargs.items() if name != "pin_memory"}
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    reads_gpu = any(isinstance(tensor, OnGpu) for tensor in tensors)
    device = kwargs.get("device")
    makes_gpu = reads_gpu if device is None else device.type == "cuda"
    if not (reads_gpu or makes_gpu):
        return operation(*args, **kwargs)
    _check(operation, args, kwargs, tensors)
    if device is not None and makes_gpu:
        kwargs["device"] = torch.device("meta" if card.shapes_only else "cpu")
    plain_args, plain_kwargs = tree_map(lambda leaf: leaf.contents if isinstance(leaf, OnGpu) else leaf, (args, kwargs))
    # The kernels that conjugate lazily are switched off below Python's dispatch, and complex arithmetic needs them.
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.Conjugate, False):
        result = (_without_values if card.shapes_only else _with_values)(operation, plain_args, plain_kwargs)
        if operation in _CONVOLUTIONS:
            card.convolutions.add((operation.overloadpacket.__name__, torch.backends.cudnn.conv.fp32_precision))
            result = _in_cudnn_layout(result, tensors)
        given = {id(tensor.contents if isinstance(tensor, OnGpu) else tensor): tensor for tensor in tensors}

        def wrapped(leaf):
            if not isinstance(leaf, torch.Tensor):
                return leaf
            if operation._schema.is_mutable and id(leaf) in given:
                return given[id(leaf)]
            return OnGpu(leaf.resolve_conj()) if makes_gpu else leaf

        return tree_map(wrapped, result)


def _check(operation, args, kwargs, tensors):
    """Refuses what CUDA refuses, and counts what would make the host wait."""
    on_gpu = [tensor for tensor in tensors if isinstance(tensor, OnGpu)]
    on_cpu = [tensor for tensor in tensors if not isinstance(tensor, OnGpu)]
    if operation in _COPIES:
        leaves_gpu = kwargs.get("device") is not None and kwargs["device"].type != "cuda"
        non_blocking = kwargs.get("non_blocking") or args[2:3] == (True,)
        if (on_cpu or leaves_gpu) and not non_blocking:
            card.sync("copy")
    elif (
        operation in _INDEXING
        and isinstance(args[0], OnGpu)
        and all(isinstance(t, OnGpu) or not t.ndim for t in args[2:3])
    ):
        if any(index is not None and (index.dtype == torch.bool or not isinstance(index, OnGpu)) for index in args[1]):
            card.sync("index")
    elif on_gpu and any(tensor.ndim for tensor in on_cpu):  # a CPU scalar may join in
        raise RuntimeError(f"{operation}: Expected all tensors to be on the same device, but found cuda:0 and cpu")
    if operation in _WAITING:
        card.sync(operation.overloadpacket.__name__)
    if operation.__name__.startswith("_fft") and tensors[0].dtype == torch.bfloat16:
        raise RuntimeError(f"{operation}: cuFFT has no bfloat16")


def _with_values(operation, args, kwargs):
    return operation(*args, **kwargs)


def _without_values(operation, args, kwargs):
    first = args[0] if args else None
    if operation == aten._local_scalar_dense.default:
        return torch.ones((), dtype=first.dtype).item()
    if operation == aten.equal.default:
        return True
    if operation == aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
        return torch.ones(first.shape, dtype=kwargs.get("dtype") or first.dtype)
    if operation == aten.copy_.default and not first.is_meta:
        return first.fill_(1)
    if operation == aten.nonzero.default:  # as large as it could be
        return first.new_empty(first.numel(), first.ndim, dtype=torch.int64)
    if operation == aten.bincount.default:
        return first.new_empty(max(first.numel() // 1000, 100), dtype=torch.float64)
    return operation(*args, **kwargs)


def _in_cudnn_layout(result, tensors):
    """cuDNN answers channels last if it is given any such tensor. The CPU's plain kernels may not."""
    layout = {4: torch.channels_last, 5: torch.channels_last_3d}.get(tensors[0].ndim)
    fields = [tensor for tensor in tensors if tensor.ndim == tensors[0].ndim]
    if layout is None or not any(t.is_contiguous(memory_format=layout) and not t.is_contiguous() for t in fields):
        return result
    return tree_map(lambda t: t.contiguous(memory_format=layout) if t is not None and t.ndim > 3 else t, result)
