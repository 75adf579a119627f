"""A KV connector for vLLM that hands a prompt's blocks from a prefill engine to a decode engine.

vLLM loads it through `--kv-transfer-config`, once in the scheduler and once in each worker. This
file only adapts vLLM's interface to the two halves in `_vllm`.
"""

import json
import logging
from dataclasses import dataclass
from typing import Any

from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorTransferResults,
)
from vllm.v1.kv_cache_interface import FullAttentionSpec
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

import tensorwire as tw
from tensorwire._vllm.scheduler import Plan, Scheduler
from tensorwire._vllm.worker import Options, Worker

__all__ = ["TensorwireConnector"]

_UNSUPPORTED_PARALLELISM = (
    "pipeline_parallel_size",
    "decode_context_parallel_size",
    "prefill_context_parallel_size",
)


@dataclass
class _Step(KVConnectorMetadata):  # type: ignore[misc]
    plan: Plan


@dataclass
class _Handshake(KVConnectorHandshakeMetadata):  # type: ignore[misc]
    """From the workers to their own scheduler, which never sees the cache."""

    cache: dict[str, str]
    peer_id: str


class TensorwireConnector(KVConnectorBase_V1):  # type: ignore[misc]
    """Takes its options from `kv_connector_extra_config`."""

    _cache_hit_source = CacheHitSource.P2P
    _scheduler: Scheduler
    _worker: Worker

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        self._options = Options.parse(self._kv_transfer_config.kv_connector_extra_config)
        for name in _UNSUPPORTED_PARALLELISM:
            if getattr(vllm_config.parallel_config, name) > 1:
                raise tw.Unsupported(f"TensorwireConnector needs a {name} of 1")
        specs = [group.kv_cache_spec for group in kv_cache_config.kv_cache_groups]
        if len(specs) != 1 or not isinstance(specs[0], FullAttentionSpec):
            raise tw.Unsupported(
                "TensorwireConnector needs layers that all have the same full-attention cache, "
                f"but this model has {[type(spec).__name__ for spec in specs]}"
            )
        _log_with_vllm()

    # The methods that vLLM calls in the scheduler.

    def set_xfer_handshake_metadata(self, metadata: dict[int, _Handshake]) -> None:
        roles = self._kv_transfer_config
        size = self._vllm_config.parallel_config.tensor_parallel_size
        workers = [metadata[rank].peer_id for rank in range(size)]
        self._scheduler = Scheduler(
            metadata[0].cache, workers, produces=roles.is_kv_producer, consumes=roles.is_kv_consumer
        )

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.loadable_tokens(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        ids = blocks.get_block_ids()[0] if num_external_tokens else []
        self._scheduler.allocated(request, ids, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> _Step:
        return _Step(self._scheduler.take_plan())

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        well = RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED
        params = self._scheduler.finished(request, block_ids, well=request.status in well)
        return params is not None, params

    # The methods that vLLM calls in each worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, group = self._vllm_config, self._kv_cache_config.kv_cache_groups[0]
        model, names = config.model_config, sorted(group.layer_names)
        layers = [kv_caches[name] for name in names]
        heads = 1 if model.use_mla else model.get_total_num_kv_heads()
        self._worker = Worker(
            layers,
            self._options,
            blocks=self._kv_cache_config.num_blocks,
            heads=heads,
            rank=get_tensor_model_parallel_rank(),
            size=config.parallel_config.tensor_parallel_size,
            produces=self._kv_transfer_config.is_kv_producer,
        )
        attention = config.compilation_config.static_forward_context[names[0]]
        rope = getattr(model.hf_text_config, "rope_parameters", None)
        cache = {
            "model": self._options.model or model.model,
            "revision": None if self._options.model else model.revision,
            "quantization": model.quantization,
            "rope": json.dumps(rope, sort_keys=True, default=str),
            "dtype": model.dtype,
            "kv_cache_dtype": config.cache_config.cache_dtype,
            "block_size": group.kv_cache_spec.block_size,
            "layout": config.cache_config.kv_cache_layout,
            # Kernels arrange the inside of a page as they like, on a CPU by instruction set.
            "attention_backend": attention.get_attn_backend().get_name(),
            "isa": getattr(attention, "isa", None),
            "layers": len(layers),
            "page_shape": (heads, *layers[0].shape[2:]),
        }
        described = {name: str(value) for name, value in cache.items()}
        self._handshake = _Handshake(described, self._worker.peer.id)

    def get_handshake_metadata(self) -> _Handshake:
        return self._handshake

    def bind_connector_metadata(self, connector_metadata: _Step) -> None:
        super().bind_connector_metadata(connector_metadata)
        # Before this step's forward pass, for which the decoder would otherwise wait.
        self._worker.start_sends(connector_metadata.plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        self._worker.start_loads(self._get_connector_metadata().plan)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        ended = self._worker.poll(finished_req_ids)
        return KVConnectorTransferResults(
            finished_sending=ended.sent, finished_recving=ended.loaded, failed_recving=ended.failed
        )

    def shutdown(self) -> None:
        if hasattr(self, "_worker"):
            self._worker.close()

    # Whole prompts move between steps, so a forward pass has nothing to wait for.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass


def _log_with_vllm() -> None:
    """Sends our records where vLLM's go, unless the logging configuration has a place for them."""
    ours, theirs = logging.getLogger("tensorwire"), logging.getLogger("vllm")
    if ours.level == logging.NOTSET and theirs.handlers:
        ours.setLevel(theirs.level)
        ours.propagate = theirs.propagate
        for handler in theirs.handlers:
            ours.addHandler(handler)
