"""Prefill in one process, decode in another: the KV cache moves between two paged pools.

Each layer is sent as soon as it is computed, while the next one runs. The decoder must generate
exactly the tokens that a single process does. Needs torch and transformers.
"""

import argparse
from functools import partial

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, PreTrainedModel

import launch
import tensorwire as tw

PROMPT = (
    "In the year 1850, a lighthouse keeper on a small island in the North Sea began to write down "
    "everything that he saw: the ships, the birds, the weather and the tides. Forty years later, "
    "his granddaughter found the notebooks in a wooden chest. Among other things they describe"
)
NEW_TOKENS = 32
POOL_BLOCKS, BLOCK_TOKENS = 64, 16


def new_pool(model: PreTrainedModel) -> list[torch.Tensor]:
    """For each layer: [blocks, key or value, heads, tokens of a block, head size]."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    head_size = config.hidden_size // config.num_attention_heads
    shape = (POOL_BLOCKS, 2, heads, BLOCK_TOKENS, head_size)
    # Any tensor would do. Readers on this machine map those of `tw.empty`, which is fastest.
    layers = range(config.num_hidden_layers)
    return [torch.from_dlpack(tw.empty(shape, model.dtype)).zero_() for _ in layers]


def allocate_blocks(tokens: int, seed: int) -> torch.Tensor:
    """Stands in for an engine's block allocator: each side gets other ids."""
    order = torch.randperm(POOL_BLOCKS, generator=torch.Generator().manual_seed(seed))
    return order[: -(-tokens // BLOCK_TOKENS)]


def write_pages(pages: torch.Tensor, ids: torch.Tensor, kv: torch.Tensor) -> None:
    for block, chunk in zip(ids, kv.split(BLOCK_TOKENS, dim=2), strict=True):
        pages[block, :, :, : chunk.shape[2]] = chunk


def read_pages(pages: torch.Tensor, ids: torch.Tensor, tokens: int) -> torch.Tensor:
    return torch.cat(list(pages[ids]), dim=2)[:, :, :tokens]


@torch.no_grad()
def prefill(address: str, name: str, prompt: list[int]) -> None:
    model = AutoModelForCausalLM.from_pretrained(name)
    pool, ids = new_pool(model), allocate_blocks(len(prompt), seed=1)
    with tw.connect(address) as peer:
        kv = peer.register(pool)
        sends = []

        class SendingCache(DynamicCache):
            def update(
                self, keys: torch.Tensor, values: torch.Tensor, layer: int, *rest: object
            ) -> tuple[torch.Tensor, torch.Tensor]:
                write_pages(pool[layer], ids, torch.cat([keys, values]))
                sends.append(peer.send({f"request/kv/{layer}": tw.blocks(kv[layer], ids)}))
                return super().update(keys, values, layer, *rest)

        logits = model(torch.tensor([prompt]), past_key_values=SendingCache()).logits
        sends.append(peer.send({"request/token": logits[0, -1].argmax()}))
        # Once a send has ended, its blocks can serve another request.
        for op in sends:
            op.result()
        print(f"prefill: sent {len(prompt)} tokens in blocks {ids.tolist()}", flush=True)


@torch.no_grad()
def decode(address: str, name: str, prompt_tokens: int, expected: list[int]) -> None:
    model = AutoModelForCausalLM.from_pretrained(name)
    pool, ids = new_pool(model), allocate_blocks(prompt_tokens, seed=2)
    token, cache = torch.zeros((), dtype=torch.int64), DynamicCache()
    with tw.connect(address) as peer:
        kv = peer.register(pool)
        batch = {f"request/kv/{layer}": tw.blocks(kv[layer], ids) for layer in range(len(kv))}
        op = peer.fetch_async({**batch, "request/token": token}, wait=300.0)
        for layer, key in enumerate(batch):
            op.wait(keys=[key])
            keys, values = read_pages(pool[layer], ids, prompt_tokens)
            cache.update(keys[None], values[None], layer)
        receipt = op.result()
    print(f"decode: {receipt.bytes} bytes over {receipt.transports} into blocks {ids.tolist()}")

    tokens = [int(token)]
    while len(tokens) < len(expected):
        logits = model(torch.tensor([tokens[-1:]]), past_key_values=cache).logits
        tokens.append(int(logits[0, -1].argmax()))
    if tokens != expected:
        raise SystemExit(f"decode generated {tokens}, but a single process {expected}")
    print(f"decode: all {len(tokens)} tokens equal those of a single process")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    name = parser.parse_args().model

    tokenizer = AutoTokenizer.from_pretrained(name)
    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = prompt.input_ids[0].tolist()
    alone = AutoModelForCausalLM.from_pretrained(name).generate(
        **prompt, max_new_tokens=NEW_TOKENS, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    expected = alone[0, len(tokens) :].tolist()

    with tw.Node() as node:
        launch.run(
            {
                "prefill": partial(prefill, node.address, name, tokens),
                "decode": partial(decode, node.address, name, len(tokens), expected),
            }
        )
    print(f"... {tokenizer.decode(expected)!r}")


if __name__ == "__main__":
    main()
