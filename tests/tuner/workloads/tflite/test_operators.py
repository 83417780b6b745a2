"""Each operator, with drawn sizes, scales and zero points, against LiteRT's reference kernel."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from search_spaces import ir
from tuner.graph.distinct_tasks import workload_at
from tuner.graph.integer.scales import Scale, every_value
from tuner.workloads.loading import load_workload

seeds, sides, steps = st.integers(0, 2**31), st.integers(1, 3), st.integers(1, 2)
bytes_, any_type = st.sampled_from(["int8", "uint8"]), st.sampled_from(["int8", "uint8", "float32"])
activations, paddings = st.sampled_from([0, 1, 2, 3]), st.sampled_from([0, 1])
# Round scales make ties, which is where one rounding differs from another.
scales = st.one_of(st.floats(0.004, 0.3), st.sampled_from([2**-7, 2**-4, 0.125, 0.1, 0.03]))
few, many = settings(max_examples=12), settings(max_examples=40)


def all_pairs(dtype):
    return [grid.astype(dtype) for grid in np.meshgrid(*[every_value(dtype)] * 2)]


@many
@given(seeds, any_type, st.booleans(), sides, sides, steps, steps, paddings, activations, scales)
def test_convolutions(
    new_model, matches_litert, seed, dtype, depthwise, r, s, stride, dilation, padding, act, scale
):
    m = new_model(seed, dtype)
    channels, multiple = m.rng.integers(1, 6), m.rng.integers(1, 4)
    filters = channels * multiple
    steps = m.rng.uniform(0.3, 2, filters if dtype == "int8" else 1) * scale / 40
    shape = (1, r, s, filters) if depthwise else (filters, r, s, channels)
    zero = 0 if dtype == "int8" else None
    inputs = [
        m.input((2, 11, 12, channels)),
        m.weights(shape, steps, zero=zero, axis=3 * depthwise),
    ]
    options = {"strideH": stride, "strideW": r, "dilationWFactor": dilation, "padding": padding}
    options |= {"depthMultiplier": multiple} if depthwise else {}
    m.op(
        "DEPTHWISE_CONV_2D" if depthwise else "CONV_2D",
        [*inputs, m.bias(steps * 0.05, filters)],
        m.tensor(scale=scale),
        "DepthwiseConv2D" if depthwise else "Conv2D",
        fusedActivationFunction=act,
        **options,
    )
    matches_litert(m.save())


@many
@given(seeds, st.integers(-36, 3), st.integers(4, 30))
def test_a_convolution_with_extreme_scales_and_biases(new_model, matches_litert, seed, least, bits):
    m = new_model(seed)
    steps = 2.0 ** m.rng.uniform(least, min(least + 16, 4), 8)
    x, w = m.input((1, 16, 16, 1), 1), m.weights((8, 1, 1, 1), steps, zero=0)
    bias = m.bias(steps, 8, 2 ** min(bits, 25 - least - 16 if least > -12 else 30))
    m.op("CONV_2D", [x, w, bias], m.tensor(scale=1), "Conv2D", strideH=1, strideW=1)
    matches_litert(m.save())


@many
@given(seeds, any_type, st.booleans(), st.booleans(), activations, scales, scales)
def test_fully_connected(new_model, matches_litert, seed, dtype, by_channel, keeps, act, a, b):
    m = new_model(seed, dtype)
    steps = m.rng.uniform(0.5, 2, 9) / 128 if by_channel and dtype == "int8" else 2**-7
    w = m.weights((9, 3), steps, zero=0 if dtype == "int8" else None)
    inputs = [m.input((4, 300, 3), a), w, m.bias(steps * a, 9) if seed % 3 else -1]
    options = {"keepNumDims": keeps, "fusedActivationFunction": act}
    m.op("FULLY_CONNECTED", inputs, m.tensor(scale=b), "FullyConnected", **options)
    matches_litert(m.save())


def test_fully_connected_with_ties_that_no_multiplier_gives(new_model, matches_litert, run):
    m = new_model()
    w = m.tensor((1, 1), 1, 0, data=[[49]])
    m.op(
        "FULLY_CONNECTED",
        [m.input((256, 1), 1, zero=0), w, -1],
        m.tensor(scale=98, zero=0),
        "FullyConnected",
    )
    matches_litert(m.save(), every_value("int8").astype("int8").reshape(256, 1), run=run)


@few
@given(seeds, st.sampled_from(["int8", "float32"]), st.booleans(), st.booleans(), st.booleans())
def test_batch_matmul(new_model, matches_litert, seed, dtype, flips_a, flips_b, is_constant):
    m = new_model(seed, dtype)
    a, shape = (
        m.input((2, 3, 5, 40) if flips_a else (2, 3, 40, 5)),
        (3, 30, 5) if flips_b else (3, 5, 30),
    )
    b = m.weights(shape, 0.011) if is_constant else m.input(shape, 0.011)
    m.op("BATCH_MATMUL", [a, b], m.tensor(scale=0.17), "BatchMatMul", adjX=flips_a, adjY=flips_b)
    matches_litert(m.save())


@pytest.mark.parametrize("name", ["ADD", "SUB", "MUL"])
@many
@given(seeds, bytes_, scales, scales, scales, activations)
def test_every_pair_of_inputs(new_model, matches_litert, name, seed, dtype, a, b, c, act):
    m = new_model(seed, dtype)
    inputs = [m.input((256, 256), a), m.input((256, 256), b)]
    m.op(name, inputs, m.tensor(scale=c), name.title(), fusedActivationFunction=act)
    matches_litert(m.save(), *all_pairs(dtype))


@pytest.mark.parametrize("name", ["ADD", "MUL", "MAXIMUM", "MINIMUM"])
@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("shape", [(), (5,), (3, 1, 1)])
def test_broadcasting(new_model, matches_litert, name, dtype, shape):
    m = new_model(1, dtype)
    x = m.input((2, 3, 4, 5), zero=3)
    kind = name.title() if len(name) == 3 else None
    m.op(name, [m.weights(shape, 0.05, zero=3), x], m.like(x), kind)
    matches_litert(m.save())


def test_a_scalar_stays_a_scalar(new_model, matches_litert):
    m = new_model()
    mean = m.op("MEAN", [m.input((7,)), np.array([0])], m.tensor(scale=0.04), "Reducer")
    m.op("DEQUANTIZE", [m.op("RELU6", [mean], m.tensor(scale=0.03))], m.tensor(dtype="float32"))
    assert matches_litert(m.save()).graph.outputs[0].shape == ()


@pytest.mark.parametrize("name", ["AVERAGE_POOL_2D", "MAX_POOL_2D"])
@few
@given(seeds, any_type, st.integers(1, 4), sides, steps, paddings, activations)
def test_pooling(new_model, matches_litert, name, seed, dtype, r, s, stride, padding, act):
    m = new_model(seed, dtype)
    x = m.input((2, 9, 8, 5))
    options = {"filterHeight": r, "filterWidth": s, "strideH": stride, "strideW": s}
    m.op(name, [x], m.like(x), "Pool2D", padding=padding, fusedActivationFunction=act, **options)
    matches_litert(m.save())


@pytest.mark.parametrize("name", ["MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"])
@few
@given(seeds, any_type, st.sets(st.integers(-1, 2), min_size=1), st.booleans(), scales)
def test_reductions(new_model, matches_litert, name, seed, dtype, axes, keeps, scale):
    m = new_model(seed, dtype)
    x = m.input((2, 7, 6, 50))
    result = m.like(x) if "REDUCE" in name or seed % 2 else m.tensor(scale=scale)
    m.op(name, [x, np.array(list(axes))], result, "Reducer", keepDims=keeps)
    matches_litert(m.save())


@many
@given(seeds, any_type, st.integers(1, 300), scales, st.sampled_from([1, 0.5, 3]))
def test_softmax(new_model, matches_litert, seed, dtype, width, scale, beta):
    m = new_model(seed, dtype)
    result = m.tensor(scale=1 / 256, zero=-128 * (dtype == "int8"))
    m.op("SOFTMAX", [m.input((3, 20, width), scale)], result, "Softmax", beta=beta)
    matches_litert(m.save())


@pytest.mark.parametrize(
    "name", ["LOGISTIC", "TANH", "HARD_SWISH", "LEAKY_RELU", "RELU", "RELU6", "RELU_N1_TO_1"]
)
@few
@given(seeds, any_type, scales, scales)
def test_activations(new_model, matches_litert, name, seed, dtype, before, after):
    m = new_model(seed, dtype)
    least = -128 * (dtype == "int8")
    fixed = {"LOGISTIC": (1 / 256, least), "TANH": (1 / 128, least + 128)}
    options = {"kind": "LeakyRelu", "alpha": 0.2} if name == "LEAKY_RELU" else {}
    m.op(name, [m.input((256,), before)], m.tensor((), *fixed.get(name, (after,))), **options)
    x = np.linspace(-8, 8, 256) if dtype == "float32" else every_value(dtype)
    matches_litert(m.save(), x.astype(dtype))


# Their ratios are ties in float32, and fall a little to either side in float64.
DECIMAL_SCALES = [(0.25, 0.1), (0.1, 0.04), (0.03, 0.02), (0.15, 0.1), (0.07, 0.02), (0.125, 0.05)]


@pytest.mark.parametrize(
    ("name", "alpha"),
    [("RELU", 0), ("RELU6", 0), ("HARD_SWISH", 0), *(("LEAKY_RELU", a) for a in (0.1, 0.2, 0.3))],
)
def test_activations_at_ties(new_model, matches_litert, name, alpha):
    for before, after in DECIMAL_SCALES:
        m, options = new_model(0, "int8"), {"kind": "LeakyRelu", "alpha": alpha} if alpha else {}
        m.op(name, [m.input((256,), before)], m.tensor((), after), **options)
        matches_litert(m.save(), every_value("int8").astype("int8"))


@pytest.mark.parametrize("name", ["ADD", "MUL"])
@pytest.mark.parametrize("other", [0.125, 0.1, 1.0])
def test_pairs_at_ties(new_model, matches_litert, name, other):
    for before, after in DECIMAL_SCALES:
        m = new_model(0, "int8")
        inputs = [m.input((256, 256), before), m.input((256, 256), other)]
        m.op(name, inputs, m.tensor(scale=after), name.title())
        matches_litert(m.save(), *all_pairs("int8"))


@pytest.mark.parametrize("name", ["ABS", "EXP", "GELU", "LOG", "NEG", "RSQRT", "SQRT", "SQUARE"])
def test_functions_of_floats(new_model, matches_litert, name):
    m = new_model(0, "float32")
    m.op(name, [m.input((50,))], m.tensor(), "Gelu" if name == "GELU" else None)
    matches_litert(m.save(), np.linspace(0.1, 4, 50, dtype="float32"))


@few
@given(seeds, bytes_, bytes_, scales, scales)
def test_requantize(new_model, matches_litert, seed, source, target, before, after):
    m = new_model(seed, source)
    m.op("QUANTIZE", [m.input((256,), before)], m.tensor(scale=after, dtype=target))
    m.op("DEQUANTIZE", m.graph.outputs, m.tensor(dtype="float32"))
    matches_litert(m.save(), every_value(source).astype(source))


@pytest.mark.parametrize(("dtype", "scale"), [("int8", 0.25), ("uint8", 0.037)])
def test_quantize_at_and_around_every_tie(new_model, matches_litert, run, dtype, scale):
    ties = (np.arange(-300, 300, 0.5) * scale).astype("float32")
    x = np.stack([ties, np.nextafter(ties, -np.inf), np.nextafter(ties, np.inf)])
    m = new_model(0, dtype)
    m.op("QUANTIZE", [m.input(x.shape, dtype="float32")], m.tensor(scale=scale))
    matches_litert(m.save(), x, run=run)


a = np.array
MOVES = {
    "pad": lambda m, x: m.op("PAD", [x, a([[0, 1], [2, 0], [1, 1], [0, 3]])], m.like(x)),
    "reshape": lambda m, x: m.op("RESHAPE", [x, a([-1, 12])], m.like(x)),
    "reshape by option": lambda m, x: m.op("RESHAPE", [x], m.like(x), "Reshape", newShape=[6, -1]),
    "transpose": lambda m, x: m.op("TRANSPOSE", [x, a([3, 0, 2, 1])], m.like(x)),
    "squeeze": lambda m, x: m.op("SQUEEZE", [x], m.like(x), "Squeeze"),
    "expand": lambda m, x: m.op("EXPAND_DIMS", [x, a([-1])], m.like(x)),
    "slice": lambda m, x: m.op("SLICE", [x, a([0, 1, 0, 2]), a([1, 2, -1, 3])], m.like(x)),
    "strided": lambda m, x: m.op(
        "STRIDED_SLICE",
        [x, a([0, -2, 3, 1]), a([1, 0, 0, 0]), a([1, 1, -2, 2])],
        m.like(x),
        "StridedSlice",
        shrinkAxisMask=2,
        endMask=8,
    ),
    "concat": lambda m, x: m.op("CONCATENATION", [x, x, x], m.like(x), "Concatenation", axis=-2),
    "pack": lambda m, x: m.op("PACK", [x, x], m.like(x), "Pack", axis=1, valuesCount=2),
    "unpack": lambda m, x: m.op("UNPACK", [x], [m.like(x) for _ in "abc"], "Unpack", axis=1, num=3),
    "split": lambda m, x: m.op("SPLIT", [a(3), x], [m.like(x), m.like(x)], "Split", numSplits=2),
    "split by sizes": lambda m, x: m.op(
        "SPLIT_V", [x, a([-1, 1]), a(2)], [m.like(x), m.like(x)], "SplitV", numSplits=2
    ),
}


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("move", MOVES)
def test_moving_data(new_model, matches_litert, move, dtype):
    m = new_model(2, dtype)
    x = m.input((1, 3, 4, 6))
    MOVES[move](m, m.op("RELU6", [x], m.like(x)))
    matches_litert(m.save())


@few
@given(seeds, scales, scales)
def test_concatenating_uint8_of_other_scales(new_model, matches_litert, seed, first, second):
    m = new_model(seed, "uint8")
    inputs = [m.input((256,), first), m.input((256,), second)]
    m.op("CONCATENATION", inputs, m.tensor(scale=0.07), "Concatenation")
    matches_litert(m.save(), *[np.arange(256, dtype="uint8")] * 2)


@settings(max_examples=6)
@given(seeds, st.booleans(), st.sampled_from([0, 1.5]), st.integers(9, 15))
def test_lstm(new_model, matches_litert, seed, time_major, clip, cell_bits):
    m = new_model(seed)
    x, zero = m.input((4, 4, 5)), m.rng.integers(-20, 20)
    weights = [m.weights((16, n), m.rng.uniform(0.002, 0.008), zero=0) for n in [5] * 4 + [16] * 4]
    states = [m.tensor((4, 16), 0.0071, zero), m.tensor((4, 16), 2.0**-cell_bits, 0, "int16")]
    for state in states:
        m.graph.tensors[state].isVariable = True
    biases = [m.bias(1e-4, 16) for _ in range(4)]
    inputs = [x, *weights, -1, -1, -1, *biases, -1, -1, *states, -1, -1, -1, -1]
    options = {"timeMajor": time_major, "cellClip": clip, "fusedActivationFunction": 4}
    result = m.like(states[0])
    m.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, result, "UnidirectionalSequenceLSTM", **options)
    m.graph.operators[-1].intermediates = [m.like(states[0]) for _ in range(5)]
    matches_litert(m.save())


def residual_block(m, x):
    zero = m.graph.tensors[x].quantization.zeroPoint[0]
    steps = m.rng.uniform(0.001, 0.002, 8)
    padded = m.op("PAD", [x, a([[0, 0], [1, 1], [1, 1], [0, 0]])], m.like(x))
    inputs = [padded, m.weights((8, 3, 3, 8), steps, zero=0), m.bias(steps * 0.05, 8)]
    result = m.tensor(scale=m.rng.uniform(0.05, 0.1), zero=m.rng.integers(-50, 50))
    y = m.op("CONV_2D", inputs, result, "Conv2D", strideH=1, strideW=1, padding=1)
    return m.op("ADD", [x, y], m.tensor(scale=0.05, zero=zero), "Add", fusedActivationFunction=1)


def test_blocks_with_other_scales_are_one_task_of_integers(new_model, matches_litert, run):
    m = new_model()
    residual_block(m, residual_block(m, m.input((1, 6, 6, 8), zero=-20)))
    (each,) = matches_litert(m.save(), run=run).tasks
    assert (each.record.label, len(each.steps)) == ("conv2d 3x3 8->8 6x6 int8 +rescale+add+clip", 2)
    assert {ir.dtype_of(stage.buffer) for stage in each.task.stages} == {"int8", "int32"}


def test_an_open_batch_is_set_by_dim(new_model, matches_litert):
    m = new_model()
    x = m.input((1, 6, 6, 8))
    m.graph.tensors[x].shapeSignature = [-1, 6, 6, 8]
    residual_block(m, x)
    assert matches_litert(m.save()).graph.outputs[0].shape == (1, 6, 6, 8)
    assert matches_litert(m.save(), dims={"batch": 3}).graph.outputs[0].shape == (3, 6, 6, 8)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, "uint8") for name in ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV")),
        *((name, "int8") for name in ("CONV_2D", "TRANSPOSE_CONV", "BATCH_MATMUL")),
    ],
)
def test_two_scales_are_multiplied_in_the_reference_s_precision(
    new_model, matches_litert, name, dtype
):
    """Few scales make that show in a result, so some that do are searched for."""
    m, values = new_model(0, dtype), every_value(dtype).astype(dtype)
    zero = 128 * (dtype == "uint8")
    products = np.unique(np.outer(*[every_value("int8")] * 2))
    while True:
        a, b, c = m.rng.uniform([0.01, 0.01, 0.02], [0.03, 0.03, 0.05]).astype("float32")
        factors = np.array([[float(a * b)], [float(a) * float(b)]]) / float(c)
        results = np.clip(Scale.near(factors, double_rounding=True)(products), -128, 127)
        if (results[0] != results[1]).any():
            break
    shapes = {"BATCH_MATMUL": (1, 1, 1, 256), "DEPTHWISE_CONV_2D": (1, 1, 1, 256)}
    x = m.input((1, 1, 256, 1), a, zero=zero)
    w = m.tensor(shapes.get(name, (256, 1, 1, 1)), b, zero, data=values)
    bias, result = m.tensor([256], a * b, 0, "int32", np.zeros(256)), m.tensor(scale=c, zero=zero)
    steps = {"strideH": 1, "strideW": 1}
    if name == "BATCH_MATMUL":
        m.op(name, [x, w], result, "BatchMatMul")
    elif name == "TRANSPOSE_CONV":
        m.op(name, [np.array([1, 1, 256, 256]), w, x, bias], result, "TransposeConv", **steps)
    elif name == "CONV_2D":
        m.op(name, [x, w, bias], result, "Conv2D", **steps)
    else:
        m.op(name, [x, w, bias], result, "DepthwiseConv2D", depthMultiplier=256, **steps)
    matches_litert(m.save(), values.reshape(1, 1, 256, 1))


def test_a_batch_may_be_a_range_through_a_computed_reshape(new_model, reference, evaluated):
    m = new_model(0, "float32")
    x = m.input([1, 2, 3])
    m.graph.tensors[x].shapeSignature = [-1, 2, 3]
    shape = m.op("SHAPE", [x], m.tensor([3], dtype="int32"), "Shape", outType=2)
    bounds = [np.array([0]), np.array([1]), np.array([1])]
    batch = m.tensor(dtype="int32")
    m.op("STRIDED_SLICE", [shape, *bounds], batch, "StridedSlice", shrinkAxisMask=1)
    flat = m.op("PACK", [batch, np.array(6)], m.tensor([2], dtype="int32"), "Pack", valuesCount=2)
    rows = m.op("RESHAPE", [x, flat], m.tensor([1, 6]))
    m.op("FULLY_CONNECTED", [rows, m.weights([4, 6], None)], m.tensor([1, 4]), "FullyConnected")
    workload = load_workload(path := m.save(), {"batch": (1, 9)})
    for size in (1, 5):
        images = m.values([size, 2, 3], "float32").astype("float32")
        (found,) = evaluated(workload_at(workload, {"batch": size}), images)
        np.testing.assert_allclose(found, reference(path, images)[0], 1e-4, 1e-4, strict=True)
