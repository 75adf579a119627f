"""A vLLM CPU worker whose kernels are plain PyTorch, since the published wheel has only CUDA's."""

import torch
from vllm import _custom_ops
from vllm.v1.worker.block_table import BlockTable
from vllm.v1.worker.cpu_worker import CPUWorker

__all__ = ["CPUWorker"]


def compute_slot_mapping(self, num_reqs, query_start_loc, positions):
    rows = torch.repeat_interleave(query_start_loc[: num_reqs + 1].diff().long())
    blocks = self.block_table.gpu[rows, positions // self.block_size].long()
    self.slot_mapping.gpu[: len(rows)] = blocks * self.block_size + positions % self.block_size


def reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    block_size = key_cache.shape[2]
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots // block_size, :, slots % block_size] = new[: len(slots)]


def attention(*, query, key_cache, value_cache, output, query_start_loc, seq_lens, **rest):
    starts = query_start_loc.tolist()
    for row, length in enumerate(seq_lens.tolist()):
        start, end = starts[row : row + 2]
        blocks = rest["block_table"][row, : -(-length // key_cache.shape[2])].long()
        keys, values = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length]
            for cache in (key_cache, value_cache)
        )
        visible = torch.ones(end - start, length, dtype=torch.bool).tril(length - (end - start))
        queries = query[start:end].transpose(0, 1)
        output[start:end] = torch.nn.functional.scaled_dot_product_attention(
            queries, keys, values, visible, scale=rest["scale"], enable_gqa=True
        ).transpose(0, 1)


torch.ops._C.init_cpu_memory_env = lambda nodes: None
torch.ops._C.greedy_argmax = lambda logits: logits.argmax(dim=-1).view(-1)
torch.ops._C.fused_gumbel_argmax = lambda logits, _: logits.softmax(-1).multinomial(1).view(-1)
BlockTable.compute_slot_mapping = compute_slot_mapping
_custom_ops.cpu_attn_get_scheduler_metadata = lambda **_: None
_custom_ops.cpu_attn_reshape_and_cache = reshape_and_cache
_custom_ops.cpu_attention_with_kv_cache = attention
