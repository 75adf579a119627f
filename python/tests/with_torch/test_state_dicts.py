"""`tensorwire.torch` without ranks: versions, ties and snapshots."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import tensorwire as tw
from samples import both_transports
from tensorwire.torch import fetch_state_dict, publish_state_dict, withdraw_state_dict

pytestmark = pytest.mark.torch


def weights(step, size=1000):
    return {name: torch.arange(size) * 3 + n + step * 7 for n, name in enumerate("abc")}


def equal(left, right):
    return left.keys() == right.keys() and all(torch.equal(left[key], right[key]) for key in left)


@pytest.mark.timeout(900)
def test_a_real_model_is_filled_in_place_and_tied_weights_move_once(owner, reader):
    trained = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    fresh = AutoModelForCausalLM.from_config(trained.config).eval()
    publish_state_dict(owner, trained, prefix="m/", version=3)
    receipt = fetch_state_dict(reader, fresh, prefix="m/")
    assert receipt.version == 3
    assert receipt.bytes == sum(parameter.nbytes for parameter in trained.parameters())
    assert fresh.lm_head.weight is fresh.transformer.wte.weight
    tokens = torch.tensor([[464, 3797, 3332]])
    assert torch.equal(fresh(tokens).logits, trained(tokens).logits)


@pytest.mark.parametrize("copy", [False, True])
def test_ties_need_not_be_the_same_on_both_sides(owner, reader, copy):
    shared = torch.rand(4)
    publish_state_dict(owner, {"embed": shared, "head": shared}, copy=copy)
    untied = {"embed": torch.zeros(4), "head": torch.zeros(4)}
    fetch_state_dict(reader, untied)
    assert equal(untied, {"embed": shared, "head": shared})
    out = torch.zeros(4)
    assert fetch_state_dict(reader, {"only here": out, "head": out}).versions == {"head": 0}
    assert torch.equal(out, shared)


def test_a_half_published_version_is_passed_over(owner, reader):
    publish_state_dict(owner, weights(1), version=1)
    publish_state_dict(owner, {"a": weights(2)["a"]}, version=2)
    publish_state_dict(owner, {"b": tw.shard(weights(2)["b"][:500], [0], [1000])}, version=2)
    out = weights(0)
    assert fetch_state_dict(reader, out).version == 1
    assert equal(out, weights(1))
    for choice in ({"newer_than": 1}, {"version": 2}):
        with pytest.raises(tw.NotFound, match="'b' is not complete at version 2") as caught:
            fetch_state_dict(reader, out, wait=0.05, **choice)
        assert list(caught.value.failures) == ["b", "c"]
        assert equal(out, weights(1))


def test_a_mismatch_is_found_before_any_tensor_changes(owner, reader):
    publish_state_dict(owner, weights(1))
    out = weights(0) | {"c": torch.zeros(1000)}
    with pytest.raises(tw.Mismatch, match=r"'c' is offered as int64\[1000\], not float32\[1000\]"):
        fetch_state_dict(reader, out)
    assert torch.equal(out["a"], weights(0)["a"])


def test_snapshots_outlive_changes_and_only_the_newest_are_kept(owner, reader):
    live, out = weights(0), weights(0)
    for step in range(1, 6):
        for name, tensor in weights(step).items():
            live[name].copy_(tensor)
        publish_state_dict(owner, live, version=step, keep=3)
    assert owner.stat(["a"])[0].versions == (3, 4, 5)
    fetch_state_dict(reader, out, version=3)
    assert equal(out, weights(3))


def test_views_arrays_and_bytes_are_snapshots_too(owner, reader):
    grid, array, blob = torch.arange(12.0).view(3, 4), np.arange(4), bytearray(b"abcd")
    rows = tw.shard(grid[1:], (1, 0), (3, 4))
    state = {"rows": rows, "column": tw.blocks(grid, [2], axis=1), "raw": tw.raw(blob)}
    publish_state_dict(owner, state | {"array": array})
    grid.zero_()
    array[:] = blob[:] = [0] * 4

    out = {"column": torch.zeros(3, 1), "array": np.zeros(4, int), "raw": torch.zeros(1).int()}
    fetch_state_dict(reader, out)
    assert (out["column"].tolist(), out["array"].tolist()) == ([[2], [6], [10]], [0, 1, 2, 3])
    assert out["raw"].numpy().tobytes() == b"abcd"
    last = torch.zeros(1, 4)
    reader.fetch({"rows": tw.shard(last, (2, 0), (3, 4))})
    assert last.tolist() == [[8, 9, 10, 11]]


def test_dtype_casts_the_floating_point_tensors(owner, reader):
    live = {"w": torch.rand(3, 5).t(), "count": torch.tensor(2**40), "view": torch.rand(4)}
    publish_state_dict(owner, live | {"view": tw.shard(live["view"], [0], [4])}, dtype=torch.half)
    expected = {name: t.half() if t.is_floating_point() else t for name, t in live.items()}
    out = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
    fetch_state_dict(reader, out)
    assert equal(out, expected)
    with pytest.raises(ValueError, match="needs copy=True"):
        publish_state_dict(owner, live, dtype=torch.half, copy=False)
    with pytest.raises(TypeError, match="floating-point"):
        publish_state_dict(owner, live, dtype=torch.int8)


def test_strict_refuses_extra_keys_before_any_tensor_changes(owner, reader):
    owner.publish({"unrelated": b"1"}, version=1)
    publish_state_dict(owner, weights(1), version=1)
    owner.put({f"stored/{name}": tensor for name, tensor in weights(1).items()})
    for prefix in ("", "stored/"):
        out = {"a": weights(0)["a"]}
        with pytest.raises(tw.Mismatch, match="b' is offered, but") as caught:
            fetch_state_dict(reader, out, prefix=prefix, strict=True)
        assert list(caught.value.failures) == [f"{prefix}b", f"{prefix}c"]
        assert torch.equal(out["a"], weights(0)["a"])
        fetch_state_dict(reader, out, prefix=prefix)
        assert torch.equal(out["a"], weights(1)["a"])
        fetch_state_dict(reader, weights(0), prefix=prefix, strict=True)


def test_a_new_version_ends_an_older_one_in_the_same_memory(owner, reader):
    live = weights(1) | {"empty": torch.zeros(0)}
    publish_state_dict(owner, live, version=1, copy=False)
    publish_state_dict(owner, live, version=2, copy=False)
    assert owner.stat(["a"])[0].versions == (2,)
    withdraw_state_dict(owner, live)
    assert owner.list() == []
    assert [stat.key for stat in owner.list(".tensorwire/")] == [".tensorwire/runs/|head"]


def test_a_failed_publish_leaves_nothing_of_its_own(owner, reader):
    reader.publish({"b": b"taken"})
    with pytest.raises(tw.AlreadyExists):
        publish_state_dict(owner, weights(1))
    assert [stat.key for stat in owner.list()] == ["b"]


@pytest.mark.parametrize("successor", [True, False])
def test_a_version_lost_in_mid_fetch_is_replaced_or_reported(owner, reader, monkeypatch, successor):
    publish_state_dict(owner, weights(1), version=1)
    fetch = tw.Peer.fetch

    def fetch_after_a_withdrawal(peer, batch, **options):
        if options["version"] == 1:
            owner.withdraw(["b"])
            if successor:
                publish_state_dict(owner, weights(2), version=2)
        return fetch(peer, batch, **options)

    monkeypatch.setattr(tw.Peer, "fetch", fetch_after_a_withdrawal)
    out = weights(0)
    if successor:
        assert fetch_state_dict(reader, out).version == 2
        assert equal(out, weights(2))
    else:
        with pytest.raises(tw.Withdrawn, match="may be a mixture"):
            fetch_state_dict(reader, out, wait=0.1)


@both_transports
@pytest.mark.parametrize("copy", [False, True])
@pytest.mark.parametrize("relay", [False, True])
def test_readers_of_a_free_running_trainer_never_see_a_mixture(node, owner, transport, copy, relay):
    size, steps, served = 100_000, 60, threading.Semaphore(0)

    def serve():
        out, version = weights(0, size), 0
        with tw.connect(node.address, transports=[transport]) as peer:
            while version < steps:
                version = fetch_state_dict(peer, out, newer_than=version, relay=relay).version
                assert equal(out, weights(version, size))
                served.release()

    with ThreadPoolExecutor(3) as pool:
        readers, live = [pool.submit(serve) for _ in range(3)], weights(0, size)
        for step in range(1, steps + 1):
            if not copy:
                withdraw_state_dict(owner, live, grace=0)
            for tensor in live.values():
                tensor += 7
            publish_state_dict(owner, live, version=step, copy=copy, keep=1, grace=0)
            # The first reader to finish lets the next step overtake the others.
            served.acquire(timeout=1)
        for finished in readers:
            finished.result()


def test_a_relay_may_fetch_the_version_that_it_holds(owner, reader):
    publish_state_dict(owner, weights(1), version=1)
    out = weights(0)
    for _ in range(2):
        assert fetch_state_dict(reader, out, relay=True).version == 1
    assert equal(out, weights(1))


def test_wrong_arguments_are_named(reader):
    with pytest.raises(TypeError, match="module or a state dict"):
        fetch_state_dict(reader, [torch.zeros(1)])
    with pytest.raises(ValueError, match="not both"):
        fetch_state_dict(reader, weights(0), version=1, newer_than=0)
    with pytest.raises(TypeError, match="key 'p/extra': dict is not a tensor"):
        publish_state_dict(reader, {"extra": {}}, prefix="p/")
    with pytest.raises(tw.Unsupported, match=r"key 'weight'.*meta"):
        fetch_state_dict(reader, torch.nn.Linear(2, 2, device="meta"))
