"""Whatever bytes a client sends, the decoder returns sound tensors or raises `InputError`."""

import io

import numpy as np
import pytest
import torch
from flwr.app import Array
from hypothesis import example, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp

from tests.strategies.federations import Network, content, local_atoms, plain_app, run
from torch_spahm.errors import InputError
from torch_spahm.strategies import Limits, SPAHMStrategy
from torch_spahm.strategies._wire import decode

LIMITS = Limits(max_bytes=4096, max_value=float("inf"))
SHAPES = hnp.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=4)
REAL = (
    hnp.boolean_dtypes()
    | hnp.integer_dtypes()
    | hnp.unsigned_integer_dtypes()
    | hnp.floating_dtypes()
)

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Reading `.npy`")


def assert_refused_or_faithful(payload):
    try:
        tensor = decode({"x": payload}, LIMITS)["x"]
    except InputError:
        return
    expected = np.load(io.BytesIO(payload))
    assert torch.isfinite(tensor).all()
    assert tensor.shape == expected.shape
    np.testing.assert_array_equal(tensor.numpy().astype(float), expected.astype(float))


@given(hnp.arrays(REAL, SHAPES), st.booleans())
def test_finite_real_arrays_decode_in_any_byte_and_memory_order(values, fortran):
    payload = Array(values.copy(order="F" if fortran else "C")).data
    if np.isfinite(values).all():
        decoded = decode({"x": payload}, LIMITS)["x"].numpy()
        np.testing.assert_array_equal(decoded.astype(float), values.astype(float), strict=True)
    else:
        with pytest.raises(InputError, match="finite"):
            decode({"x": payload}, LIMITS)


@settings(max_examples=400)
@given(
    st.lists(st.tuples(st.integers(0, 175), st.integers(0, 4), st.binary(max_size=4)), max_size=3)
)
@example(splices=[(69, 0, b"#")])  # the header then ends before its line does
def test_spliced_payloads(splices):
    payload = Array(np.arange(6.0).reshape(3, 2)).data
    for at, removed, inserted in splices:
        payload = payload[:at] + inserted + payload[at + removed :]
    assert_refused_or_faithful(payload)


@settings(max_examples=400)
@given(
    descr=st.sampled_from(["<f8", ">i2", "|b1", "<f16", "|O", "<U9", "<M8[s]", "(9,)f8", "|V0", 7]),
    shape=st.lists(st.integers(-1, 2) | st.integers() | st.booleans(), max_size=9).map(tuple),
    num_bytes=st.sampled_from([0, 1, 2, 4, 8, 16, 32]),
)
def test_made_up_headers(descr, shape, num_bytes):
    text = repr({"descr": descr, "fortran_order": False, "shape": shape}).encode()
    prefix = b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little")
    assert_refused_or_faithful(prefix + text + bytes(num_bytes))


@settings(max_examples=60)
@given(hnp.arrays(hnp.scalar_dtypes() | REAL, SHAPES | st.tuples(st.integers(0, 4), st.just(2))))
def test_no_array_ends_a_round(values):
    app = plain_app(lambda client, _: content(local_atoms(client) if client else values))
    result = run(SPAHMStrategy(), Network(app, [5, 6, 7, 8]))
    assert result.train_metrics_clientapp[1]["num-accepted"] >= 3
    assert np.isfinite(result.arrays["atoms"].numpy()).all()


def test_limits_must_be_positive():
    with pytest.raises(InputError, match="max_atoms"):
        Limits(max_atoms=0)


def test_the_default_limits_admit_a_deep_network_and_the_widest_sums():
    payloads = {f"layer {i}": Array(np.ones(1)).data for i in range(1000)}
    assert len(decode(payloads, Limits())) == 1000
    assert Limits().max_bytes > 16 * (8192 + 800) ** 2 / 2
