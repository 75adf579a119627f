"""MindSpore's own CPU tensors, on both sides."""

import importlib.util

import pytest

pytestmark = [
    pytest.mark.full,
    pytest.mark.skipif(
        importlib.util.find_spec("mindspore") is None,
        reason="MindSpore is not installed; `make test-compat-full` runs this",
    ),
]


def test_t5_dev_set_get_with_mindspore_tensors(process, monkeypatch):
    monkeypatch.setenv("GLOG_v", "3")  # MindSpore prints errors only.
    setter = process("""
        import mindspore as ms
        keys = random_keys(1)
        # The result of an op, which MindSpore computes in the background.
        tensor = ms.Tensor(value_of(keys[0]) - 1) + 1
        try:
            client.dev_mset(keys, [tensor.T])
            sys.exit("a transposed tensor was accepted")
        except TypeError:
            pass
        client.mset_d2h(["row"], [tensor[1]])
        assert client.dev_mset(keys, [tensor]) == []
        meet("set")
    """)
    getter = process("""
        import mindspore as ms
        from mindspore.common.initializer import One
        keys, out = random_keys(1), ms.ops.ones((2, 3), ms.float32)
        meet("imported")
        assert client.dev_mget(keys, [out], 20_000) == []
        assert client.dev_delete(keys) == []
        assert out.nbytes == 24 and same(out.asnumpy(), value_of(keys[0]))
        assert same((out * 2).asnumpy(), value_of(keys[0]) * 2)
        lazy = ms.Tensor(shape=(3,), dtype=ms.float32, init=One())
        assert client.mget_h2d(["row"], [lazy]) == []
        assert same(lazy.asnumpy(), value_of(keys[0])[1])
    """)
    setter.expect("set")
    getter.expect("imported")
    getter.tell()
    assert getter.finish() == ""
    setter.tell()
    assert setter.finish() == ""
