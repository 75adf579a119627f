"""Eight readers load a whole model over TCP at once, and hand it on among themselves.

With `relay=True` the publisher sends the model about once, not eight times.
Needs torch, safetensors and huggingface_hub.
"""

import argparse
from functools import partial
from multiprocessing.synchronize import Barrier

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

import launch
import tensorwire as tw
from tensorwire.torch import fetch_state_dict, publish_state_dict

READERS = 8


def reader(address: str, path: str, together: Barrier, relay: bool) -> None:
    reference = load_file(path)
    weights = {name: torch.zeros_like(weight) for name, weight in reference.items()}
    with tw.connect(address, transports=["tcp"]) as peer:
        together.wait()
        fetch_state_dict(peer, weights, prefix="model/", relay=relay)
        # A server would stay anyway. While it does, it is a source for the others.
        together.wait()
    if not all(torch.equal(weights[name], reference[name]) for name in reference):
        raise SystemExit("the weights differ from the checkpoint")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--relay", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    path = hf_hub_download(options.model, "model.safetensors")
    weights = load_file(path)
    size = sum(weight.nbytes for weight in weights.values())

    with tw.Node() as node, tw.connect(node.address, transports=["tcp"]) as peer:
        publish_state_dict(peer, weights, prefix="model/", version=1)
        job = partial(reader, node.address, path, launch.context.Barrier(READERS), options.relay)
        launch.run({f"reader {number}": job for number in range(READERS)})
        sent = peer.stats().transports["tcp"].sent_bytes
    print(
        f"{READERS} readers have all {size} bytes; the publisher sent {sent / size:.2f} times that"
    )


if __name__ == "__main__":
    main()
