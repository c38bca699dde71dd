"""The backbones against float64 and against their plain forms."""

import copy
import itertools
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from hpc.nets.conv import Conv, layout
from hpc.nets.fno import FNO
from hpc.nets.gated import GatedNet
from hpc.nets.mlp import MLP
from hpc.nets.norm import Norm
from hpc.nets.unet import UNet
from tests.reference.refiner import PlainNet

#: The error allowed in a gradient: about fifty roundings of a 16-bit type, which a bias's long sum can reach.
TOLERANCE = {torch.float32: 2e-4, torch.bfloat16: 0.2, torch.float16: 0.025}


def randomised(module):
    torch.manual_seed(0)
    for parameter in module.parameters():
        parameter.data += 0.05 * torch.randn(parameter.shape)
    return module


def gradient_errors(net, inputs, dtypes=tuple(TOLERANCE)):
    """For each precision, the parameter whose gradient is furthest from float64's, and its relative error."""

    def gradients(net, inputs, dtype=None):
        with torch.autocast("cpu", dtype, enabled=dtype in (torch.bfloat16, torch.float16)):
            output = net(*inputs)
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
        return torch.autograd.grad(output, list(net.parameters()), direction.to(output.dtype) / 16)

    exact = gradients(copy.deepcopy(net).double(), [x.double() for x in inputs])
    # A gradient that is zero but for rounding, such as a bias's before a norm, is held against the typical one.
    typical = torch.stack([gradient.norm() for gradient in exact]).median()
    worst = {}
    for dtype in dtypes:
        pairs = zip(gradients(net, inputs, dtype), exact, strict=True)
        errors = [((a - b).norm() / b.norm().clamp_min(typical)).nan_to_num(torch.inf).item() for a, b in pairs]
        worst[dtype] = max(zip(errors, dict(net.named_parameters()), strict=True))
    return worst


def cases(seed, points=1500):
    """Every network, and for the U-Net every mix of periodic axes, each on a random grid of 4 to 40 points a side."""
    draw = random.Random(seed)

    def grid(dims):
        while torch.Size(sides := [draw.randint(4, 40) for _ in range(dims)]).numel() > points:
            pass
        return sides

    for dims in (2, 3):
        for wrap in itertools.product((False, True), repeat=dims):
            width, batch = draw.choice([8, 16] if dims == 2 else [4, 8]), draw.randint(1, 2)
            net = randomised(UNet(2, 2, dims, width=width, multipliers=(1, 2, 2, 4), blocks=1, attention=[2]))
            net.set_wrap(wrap)
            yield f"U-Net {wrap}", net, [torch.randn(batch, 2, *grid(dims)), torch.rand(batch)]
    yield "FNO", randomised(FNO(3, 3, width=8, modes=(2, 3, 4), hidden=16, heads=2)), [torch.randn(2, 3, *grid(3))]
    batch = draw.randint(4, 40)
    yield "MLP", randomised(MLP(4, 2, width=32, features=8)), [torch.randn(batch, 4), 16 * torch.rand(batch)]
    for dims in (2, 2, 3, 3):
        net, wrap = randomised(GatedNet(3, 2, dims, width=8)), [draw.random() < 0.5 for _ in range(dims)]
        net.set_wrap(wrap)
        yield f"gated {wrap}", net, [torch.randn(2, 3, *grid(dims))]


def test_every_network_has_the_gradients_of_float64():
    for name, net, inputs in cases(seed=0):
        for dtype, (error, parameter) in gradient_errors(net, inputs).items():
            assert error < TOLERANCE[dtype], (name, inputs[0].shape, dtype, parameter)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"size": 4, "stride": 2, "up": True}])
@pytest.mark.parametrize("grid", [(2, 4, 4), (2, 8, 3), (1, 8, 6), (8, 1, 3), (5, 5, 1), (5, 1), (5, 5, 5)])
def test_one_convolution_of_a_thin_grid_is_within_a_few_roundings(options, grid):
    conv, x = randomised(Conv(16, 16, len(grid), **options)), torch.randn(2, 16, *grid)
    for wrap in itertools.product((False, True), repeat=len(grid)):
        conv.wrap = wrap
        for dtype, (error, _) in gradient_errors(conv, [x], (torch.float32, torch.bfloat16)).items():
            assert error < TOLERANCE[dtype] / 20, (wrap, dtype)


@pytest.mark.parametrize("options", [{}, {"stride": 2}, {"size": 4, "stride": 2, "up": True}, {"float32": True}])
@pytest.mark.parametrize("grid", [(1, 2, 3), (2, 8, 8), (4, 5, 6), (5, 6, 7)])
def test_a_convolution_pads_thin_and_thick_grids_alike(options, grid):
    conv, x = Conv(2, 3, 3, **options).double(), torch.randn(2, 2, *grid, dtype=torch.float64, requires_grad=True)
    for wrap in itertools.product((False, True), repeat=3):
        conv.wrap = wrap
        if conv.up:
            theirs = F.conv_transpose3d(padded(x, wrap), conv.weight, conv.bias, 2, 3)
        else:
            theirs = F.conv3d(padded(x, wrap), conv.weight, conv.bias, conv.stride)
        assert_same_with_gradients(conv(x), theirs, [x, *conv.parameters()])


def padded(x, wrap):
    for axis, wraps in enumerate(wrap):
        x = F.pad(x, [int(side // 2 == 2 - axis) for side in range(6)], "circular" if wraps else "constant")
    return x


def assert_same_with_gradients(ours, theirs, inputs):
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sin().sum(), inputs) for y in (ours, theirs)))


@pytest.mark.parametrize("wrap", [(False, False, False), (True, True, True), (True, False, True), (False, True, False)])
def test_a_convolution_wraps_as_padding_would(wrap):
    conv, x = Conv(16, 3, 3).double(), torch.randn(2, 16, 14, 19, 17, dtype=torch.float64, requires_grad=True)
    conv.wrap = wrap
    assert_same_with_gradients(conv(x), F.conv3d(padded(x, wrap), conv.weight, conv.bias), [x, *conv.parameters()])


def test_a_periodic_unet_commutes_with_shifts():
    net, x = randomised(UNet(2, 2, 3, width=4, multipliers=(1, 2), blocks=1)), torch.randn(1, 2, 8, 8, 8)
    net.set_wrap([True] * 3)
    torch.testing.assert_close(net(x.roll((2, 4, 6), (2, 3, 4))), net(x).roll((2, 4, 6), (2, 3, 4)))


def test_the_gated_network_recomputes_the_same_gradients_and_counts_its_flops():
    net, x = randomised(GatedNet(3, 2, 3, width=4)), torch.randn(1, 3, 8, 8, 8)
    with FlopCounterMode(display=False) as counter:
        kept = net(x)
    net.recompute = "blocks"
    assert_same_with_gradients(net(x), kept, list(net.parameters()))
    assert net.cost([8] * 3)[0] == pytest.approx(counter.get_total_flops(), rel=0.3)


def test_the_gated_network_grows_no_faster_than_its_input():
    net, x = randomised(GatedNet(3, 2, 2, width=8)), torch.randn(1, 3, 9, 9)
    assert net(1e6 * x).norm() < 2e3 * net(1e3 * x).norm()


def test_the_paper_size():
    with torch.device("meta"):
        net, reference = UNet(40, 20, 3), PlainNet()
        with FlopCounterMode(display=False) as counter, torch.no_grad():
            reference(*torch.empty(2, 1, 20, 128, 128, 128), torch.zeros(1))
    assert sum(p.numel() for p in net.parameters()) == 50_367_508
    flops = net.cost([128] * 3)[0]
    assert flops == pytest.approx(counter.get_total_flops(), rel=1e-4) == pytest.approx(11.3e12, rel=0.01)


def test_bf16_keeps_the_noise_of_the_finest_level():
    """σ = 0.001 is below bf16's spacing, so it must be filtered out of the input before anything is rounded."""
    net, seen = UNet(1, 1, 3, width=4, multipliers=(1,), blocks=1), []
    net.image_proj.weight.data.zero_()[:, 0, 1, 1] = torch.tensor([-500.0, 1000, -500])
    net.down_blocks[0][0].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0][0, 0, :, :, 1:-1].float()))
    field = 1.3 + 0.001 * torch.randn(1, 1, 8, 8, 8)
    for mixed in (False, True):
        with torch.autocast("cpu", enabled=mixed):
            assert net(field).dtype == torch.float32
    assert 0 < (seen[1] - seen[0]).norm() < 0.01 * seen[0].norm()


class Watched(TorchDispatchMode):
    """Shows each operation, with its arguments and its result, to a function."""

    def __init__(self, watch):
        super().__init__()
        self.watch = watch

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        self.watch(operation, args, result)
        return result


def test_tf32_is_off_for_both_passes_of_the_first_convolution_alone():
    net, seen = UNet(5, 1, 2, width=4, multipliers=(1,), blocks=1), set()

    def watch(operation, args, _):
        if "convolution" in operation.__name__:
            first = any(x.shape == net.image_proj.weight.shape for x in args[:3] if x is not None)
            seen.add((operation.__name__.split(".")[0], first, torch.backends.cudnn.conv.fp32_precision))

    with torch.backends.cudnn.flags(allow_tf32=True):
        with Watched(watch):
            net(torch.randn(1, 5, 8, 8)).sum().backward()
        assert torch.backends.cudnn.allow_tf32
    passes = ("convolution", "convolution_backward")
    assert seen == {(name, *setting) for name in passes for setting in ((True, "ieee"), (False, "tf32"))}


@pytest.mark.parametrize("dims", [2, 3])
def test_the_gpu_norm_equals_torchs_up_to_second_derivatives(dims):
    norm = randomised(Norm(2, 6)).double()
    x = (torch.randn(2, 6, *(5, 4, 3)[:dims]).double() + 3).contiguous(memory_format=layout(dims)).requires_grad_()
    forms = (norm.by_reductions, lambda x: F.group_norm(x.contiguous(), 2, norm.weight, norm.bias))
    assert_same_with_gradients(*(form(x) for form in forms), [x, *norm.parameters()])
    slopes = [torch.autograd.grad(form(x).sin().sum(), x, create_graph=True)[0] for form in forms]
    assert_same_with_gradients(*slopes, [x, *norm.parameters()])


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-5), (torch.bfloat16, 5e-3), (torch.float16, 7e-4)])
def test_the_gpu_norm_keeps_its_digits_under_a_large_mean(dtype, tolerance):
    norm = randomised(Norm(2, 8))
    x = (300 + torch.randn(2, 8, 9, 10, 11)).to(dtype).contiguous(memory_format=layout(3)).requires_grad_()
    wide, direction = x.detach().double().contiguous().requires_grad_(), torch.randn_like(x)
    ours, exact = norm.by_reductions(x), F.group_norm(wide, 2, norm.weight.double(), norm.bias.double())
    assert ours.dtype == dtype and ours.is_contiguous(memory_format=layout(3))
    found = ours, *torch.autograd.grad(ours, [x, *norm.parameters()], direction)
    expected = exact, *torch.autograd.grad(exact, [wide, *norm.parameters()], direction.double())
    for a, b in zip(found, expected, strict=True):
        assert (a - b).norm() < tolerance * b.norm()


def test_the_gpu_norm_makes_no_float32_copy():
    norm, x, widths = Norm(2, 8), torch.randn(2, 8, 9, 10).bfloat16().requires_grad_(), set()

    def watch(operation, _, result):
        assert operation != torch.ops.aten.addcmul.default  # for which CUDA's autocast would widen every argument
        widths.update(t.itemsize for t in tree_leaves(result) if torch.is_tensor(t) and t.numel() == x.numel())

    with Watched(watch):
        norm.by_reductions(x).backward(torch.ones_like(x))
    assert widths == {2}


@pytest.mark.parametrize(("groups", "side"), [(1, 9), (8, 9), (8, 33)])
def test_the_norm_in_bf16_follows_fp32_and_spares_its_input(groups, side):
    norm, x = randomised(Norm(groups, 32)), torch.randn(3, 32, side, side).bfloat16()
    narrow, wide = x.contiguous(memory_format=torch.channels_last).requires_grad_(), x.float().requires_grad_()
    with torch.no_grad():
        inferred = norm(narrow)
    ours, exact = norm(narrow), norm(wide)
    (ours.sum() + exact.sum()).backward()
    assert torch.equal(narrow, x)
    for found, expected in ((inferred, exact), (ours, exact), (narrow.grad, wide.grad)):
        assert found.dtype == torch.bfloat16 and found.is_contiguous(memory_format=torch.channels_last)
        assert (found - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize(("dims", "channels"), [(2, 1), (2, 3), (3, 1), (3, 3)])
@pytest.mark.parametrize("mixed", [False, True])
def test_gradients_have_the_strides_that_ddp_expects(dims, channels, mixed):
    net = UNet(channels, channels, dims, width=8, multipliers=(1, 2), blocks=1, attention=[1])
    with torch.autocast("cpu", enabled=mixed):
        output = net(torch.randn(2, channels, *[8] * dims))
    output.sum().backward()
    assert [name for name, p in net.named_parameters() if p.grad.stride() != p.stride()] == []
