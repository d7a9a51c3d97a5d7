import time
from dataclasses import replace

import numpy as np
import pytest
from fake import Interface, aligned, array, last_launch, launch_count

import kiln
from kiln import conv


def image(batch, channels, size):
    return Interface(aligned((batch, size, size, channels), np.float16).transpose(0, 3, 1, 2))


@pytest.fixture(scope="module")
def layer():
    operands = {"x": image(2, 8, 6), "w": image(16, 8, 3), "y": image(2, 16, 6)}
    problem = conv.Problem(
        **{name: conv.Tensor.of(value) for name, value in operands.items()},
        window=conv.Window(pad_low=1),
        epilogue=conv.Epilogue(bias=True, vector_type="f32", activation="relu"),
    )
    plan = conv.Plan(problem, conv.Options(algorithm="direct"))
    return problem, plan, operands | {"bias": array(16)}


def test_shapes_and_layouts():
    window = conv.Window(stride=(2, 1), pad_low=(1, 0), pad_high=(0, 2), groups=2)
    assert conv.output_shape((1, 4, 8, 8), (6, 2, 3, 3), window) == (1, 6, 4, 8)
    assert conv.transposed_shape((1, 6, 4, 8), (6, 2, 3, 3), window) == (1, 4, 8, 8)
    assert conv.Tensor.of(image(2, 8, 6)) == conv.Tensor.channels_last("f16", (2, 8, 6, 6))


def test_planning_for_a_named_card(layer):
    problem = layer[0]
    options = conv.Options(device="a100", workspace_limit=0)
    algorithms = conv.list_algorithms(problem, options)
    assert algorithms["direct"] is None
    assert algorithms["halo"]
    ranked = conv.rank(problem, options)
    assert {candidate.workspace for candidate in ranked} == {0}
    assert conv.Plan(problem, options).name == ranked[0].name


def test_operands_and_scalars_reach_the_kernel(layer):
    _, plan, operands = layer
    plan.execute(**operands, scalars=conv.Scalars(alpha=1234.5))
    sent = b"".join(last_launch()["params"])
    assert all(operand.pointer in sent for operand in operands.values())
    assert np.float32(1234.5).tobytes() in sent or np.float64(1234.5).tobytes() in sent


def test_other_sizes_are_read_from_the_arrays(layer):
    _, plan, operands = layer
    plan.execute(**operands)
    small = last_launch()["grid"]
    plan.execute(**operands | {"x": image(9, 8, 40), "y": image(9, 16, 40)})
    assert np.prod(last_launch()["grid"]) > np.prod(small)


def test_compiling_in_the_background_loads_nothing(layer):
    manager = kiln.Manager(cache_dir="off")
    plan = conv.Plan(layer[0], conv.Options(algorithm="direct"), manager=manager)
    conv.compile_async([plan], manager=manager)
    deadline = time.monotonic() + 60
    while manager.statistics().compiles == 0 and time.monotonic() < deadline:
        time.sleep(0.01)
    assert (manager.statistics().compiles, manager.statistics().loads) == (1, 0)
    conv.preload([plan], manager=manager)
    assert (manager.statistics().compiles, manager.statistics().loads) == (1, 1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"w": array((16, 8, 3, 3), np.float16)}, "the plan's w is f16 16x8x3x3 with strides"),
        ({"bias": array(15)}, "the plan's bias is f32 16"),
        ({"bias": None}, "b"),
        ({"y": image(2, 16, 5)}, "2x16x5x5"),
        ({"x": image(2, 4, 6)}, "2x4x6x6"),
        ({"scale": array(16)}, "no operand 'scale'; it takes y, x, w, bias, and a workspace"),
    ],
)
def test_operands_that_dont_fit_launch_nothing(layer, changes, words):
    _, plan, operands = layer
    before = launch_count()
    with pytest.raises(kiln.Error, match=words):
        plan.execute(**operands | changes)
    assert launch_count() == before


def test_invalid_problems_name_the_field(layer):
    tensors = layer[0].x, layer[0].w, layer[0].y
    with pytest.raises(kiln.InvalidArgument, match="stride"):
        conv.Plan(conv.Problem(*tensors, conv.Window(stride=0)))
    with pytest.raises(kiln.InvalidArgument, match="swish"):
        conv.Plan(conv.Problem(*tensors, epilogue=conv.Epilogue(activation="swish")))
    with pytest.raises(TypeError, match="Tensor"):
        conv.Plan(conv.Problem(array(4)))


@pytest.fixture(scope="module")
def fused(layer):
    problem = replace(
        layer[0],
        prologue=conv.Prologue(a=True, per="image", activation="silu"),
        channel_norm=conv.ChannelNorm("l2", weight=True),
        statistics=conv.Statistics("image", norm_groups=4),
    )
    return problem, conv.Plan(problem)


def fused_operands(batch, size):
    vectors = {name: array((batch, 16)) for name in ("mean", "variance", "next_a", "next_b")}
    return vectors | {
        "a": array((batch, 8)),
        "normalized": image(batch, 16, size),
        "x": image(batch, 8, size),
        "y": image(batch, 16, size),
        "w": image(16, 8, 3),
        "bias": array(16),
        "channel_norm_weight": array(16),
    }


def test_operands_of_gives_what_execute_takes(fused):
    listed = conv.operands_of(fused[0])
    tensors = {name: conv.Tensor.of(value) for name, value in fused_operands(2, 6).items()}
    assert {operand.name: operand.tensor for operand in listed} == tensors
    outputs = [operand.name for operand in listed if operand.role == "output"]
    assert outputs == ["y", "normalized", "mean", "variance", "next_a", "next_b"]
    gradient = conv.operands_of(conv.Problem(y=fused[0].y, pass_="bgrad"))
    assert [operand[:2] for operand in gradient] == [("bias", "output"), ("y", "input")]


def test_the_operands_of_fusions_follow_the_activations_sizes(fused):
    _, plan = fused
    operands = fused_operands(3, 5)
    operands["workspace"] = array(plan.workspace_size(**operands) + 1, np.uint8)
    before = launch_count()
    for name, of_the_plan in fused_operands(2, 6).items():
        if name in ("a", "next_b", "normalized"):
            with pytest.raises(kiln.InvalidArgument, match=rf"the plan's {name} is f\d\d 3x"):
                plan.execute(**operands | {name: of_the_plan})
    assert launch_count() == before
    plan.execute(**operands)
    assert launch_count() > before


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"window": conv.Window(padding="wrap")}, ValueError, "padding must be one of zeros, "),
        ({"prologue": conv.Prologue(per="batch")}, ValueError, "one of channel, image, but is"),
        ({"channel_norm": conv.ChannelNorm("group")}, ValueError, "one of rms, layer, l2"),
        ({"statistics": conv.Statistics(norm_groups=3)}, ValueError, "divide the 16 output"),
        ({"derivative": conv.Derivative("gelu", True)}, ValueError, "the result of gelu"),
        ({"norm_backward": conv.NormBackward("row")}, ValueError, "per must be one of"),
        ({"statistics": True}, TypeError, "kiln.conv.Statistics"),
    ],
)
def test_invalid_fusions_name_the_field(layer, changes, error, words):
    with pytest.raises(error, match=words):
        conv.operands_of(replace(layer[0], **changes))
