"""Folders that transformers has saved, through the command and back into `from_pretrained`."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GPT2Config, GPT2Model

from jobs import COMMAND
from tensorwire.torch import fetch_state_dict

pytestmark = pytest.mark.torch

SHARDED = {"max_shard_size": "3KB"}


def model():
    sizes = {"n_layer": 1, "n_head": 1, "n_embd": 8, "vocab_size": 64, "n_positions": 8}
    return GPT2Model(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def copy_over(folder, **options):
    """Unlike `save_pretrained`, `cp` and downloads remove nothing."""
    model().save_pretrained(folder.with_name("next"), **options)
    shutil.copytree(folder.with_name("next"), folder, dirs_exist_ok=True)


def saved_again_as_one_file(folder):
    model().save_pretrained(folder, **SHARDED)
    model().save_pretrained(folder)


def one_file_copied_over_shards(folder):
    model().save_pretrained(folder, **SHARDED)
    copy_over(folder)


def shards_copied_over_one_file(folder):
    model().save_pretrained(folder)
    copy_over(folder, **SHARDED)


def shards_copied_over_other_shards(folder):
    model().save_pretrained(folder, max_shard_size="1KB")
    copy_over(folder, **SHARDED)


def a_tensor_in_two_shards(folder):
    model().save_pretrained(folder, **SHARDED)
    for shard in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        save_file(tensors | {"wte.weight": torch.rand(64, 8)}, shard, {"format": "pt"})


def weights_named_by_the_configuration(folder):
    model().save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "merged.safetensors")
    copy_over(folder)
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "merged.safetensors"
    (folder / "config.json").write_text(json.dumps(config))


def assert_equal(left, right):
    torch.testing.assert_close(left.state_dict(), right.state_dict(), rtol=0, atol=0)


@pytest.fixture
def copied(node, start, tmp_path):
    """Takes a folder through the store, and gives the copy."""

    def copied(folder):
        for words in ["put", folder, "--prefix", "m/"], ["fetch", "m/", "-o", tmp_path / "out"]:
            start([COMMAND, *words], TENSORWIRE_ADDRESS=node.address).finish()
        return tmp_path / "out"

    return copied


@pytest.mark.parametrize(
    "save",
    [
        saved_again_as_one_file,
        one_file_copied_over_shards,
        shards_copied_over_one_file,
        shards_copied_over_other_shards,
        a_tensor_in_two_shards,
        weights_named_by_the_configuration,
    ],
)
def test_the_copy_and_the_keys_hold_the_model_that_the_folder_loads(copied, reader, tmp_path, save):
    save(tmp_path / "in")
    original, by_keys = GPT2Model.from_pretrained(tmp_path / "in"), model()
    assert_equal(GPT2Model.from_pretrained(copied(tmp_path / "in")), original)
    fetch_state_dict(reader, by_keys, prefix="m/")
    assert_equal(by_keys, original)


def test_variants_and_subfolders_load_from_the_copy(copied, tmp_path):
    folder = tmp_path / "in"
    model().save_pretrained(folder)
    copy_over(folder, variant="ema", **SHARDED)
    model().save_pretrained(folder / "checkpoint-5")
    copy = copied(folder)
    for options in {}, {"variant": "ema"}, {"subfolder": "checkpoint-5"}:
        assert_equal(*(GPT2Model.from_pretrained(path, **options) for path in (copy, folder)))
