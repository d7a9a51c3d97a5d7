import numpy as np
import pytest
from fake import Capsule, aligned, array, last_launch

import kiln
from kiln import conv

# DLPack's codes.
E4M3, E4M3FNUZ, E5M2 = 10, 11, 12


def float8(code, *shape):
    return Capsule(aligned(shape, np.uint8), code=code)


def test_an_array_has_its_8_bit_type():
    arrays = float8(E4M3, 2), float8(E5M2, 2), array(2, np.int8), array(2, np.int32)
    assert [conv.Tensor.of(each).type for each in arrays] == ["e4m3", "e5m2", "i8", "i32"]
    with pytest.raises(kiln.InvalidArgument, match="pass e4m3fn or e5m2"):
        conv.Tensor.of(float8(E4M3FNUZ, 2))


def test_the_scales_reach_the_kernel():
    tensors = {"x": float8(E5M2, 1, 4, 5), "w": float8(E4M3, 6, 4, 3), "y": float8(E4M3, 1, 6, 3)}
    problem = conv.Problem(
        **{name: conv.Tensor.of(value) for name, value in tensors.items()},
        quantization=conv.Quantization(True, "channel", output_scale=True, amax=True),
    )
    scales = {"source_scale": array(()), "filter_scale": array(6), "output_scale": array(1)}
    operands = tensors | scales | {"amax": array(())}
    assert {operand.name for operand in conv.operands_of(problem)} == set(operands)

    plan = conv.Plan(problem, conv.Options(algorithm="direct"))
    plan.execute(**operands, scalars=conv.Scalars(output_scale=1234.5))
    sent = b"".join(last_launch()["params"])
    assert all(operand.pointer in sent for operand in operands.values())
    assert np.float64(1234.5).tobytes() in sent
    with pytest.raises(kiln.InvalidArgument, match="filter_scale is f32"):
        plan.execute(**operands | {"filter_scale": array(())})
    with pytest.raises(kiln.InvalidArgument, match="w is e4m3"):
        plan.execute(**operands | {"w": float8(E5M2, 6, 4, 3)})


def test_a_kernel_takes_float8_as_its_own_type_or_as_bytes():
    x = float8(E4M3, 4)
    for element in ("__nv_fp8_e4m3", "unsigned char", "char", "void"):
        source = f"struct __nv_fp8_e4m3; __global__ void k({element}* x) {{}}"
        kiln.compile(source, "k", grid=1, block=1)(x)
        assert last_launch()["params"] == [x.pointer]
    with pytest.raises(kiln.InvalidArgument, match="e4m3"):
        kiln.compile("__global__ void k(float* x) {}", "k", grid=1, block=1)(x)
