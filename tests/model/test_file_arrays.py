import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra.numpy import arrays

from quickwood.model.files.arrays import pack_array, unpack_array
from quickwood.model.files.container import read_document, write_document


@given(st.sampled_from([np.uint8, np.int32, np.int64, np.float64]), st.data())
def test_packing_keeps_every_bit(dtype, data):
    array = data.draw(arrays(dtype, st.integers(0, 400)))
    assert unpack_array(pack_array(array), dtype).tobytes() == array.tobytes()


def test_whole_numbers_and_zeros_take_little_room():
    assert pack_array(np.arange(200.0)).dtype == np.uint8
    assert pack_array(np.array([0.0, -0.0])).dtype == np.float32
    assert pack_array(np.eye(100) / 3)["nonzero"].size == 100


def test_the_container_is_a_safetensors_file(tmp_path):
    reader = pytest.importorskip("safetensors.numpy")
    saved = [np.arange(3, dtype=np.uint8), np.ones(2), np.zeros(0, np.int16)]
    write_document(tmp_path / "file", {"名": saved})
    tensors = reader.load_file(tmp_path / "file")
    with read_document(tmp_path / "file") as document:
        for number, array in enumerate(saved):
            np.testing.assert_array_equal(document["名"][number], array, strict=True)
            np.testing.assert_array_equal(tensors[str(number)], array, strict=True)
