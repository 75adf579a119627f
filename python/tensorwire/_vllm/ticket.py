"""What travels from prefill to decode in `kv_transfer_params`, through an untrusted HTTP client.

The key of the blocks is a hash of the whole ticket. Its secret makes the key impossible to guess,
and whoever alters the rest, to pass blocks off as another prompt's or model's, names no key at all.
It holds no address, and nothing that is derived from the token.
"""

import hashlib
import json
import re
import secrets
from array import array
from dataclasses import asdict, dataclass
from typing import Any

import tensorwire as tw

FIELDS_MAX, FIELD_CHARS_MAX, SENDERS_MAX = 32, 4096, 256


class Refused(Exception):
    """A ticket that must not be loaded, and why."""


@dataclass(frozen=True)
class Ticket:
    secret: str
    prompt: str
    cache: dict[str, str]
    """All that two engines must share for one's blocks to mean the same to the other."""
    senders: list[str]
    """The peer ids of prefill's workers, by rank."""

    @classmethod
    def issue(cls, request: Any, cache: dict[str, str], senders: list[str]) -> "Ticket":
        return cls(secrets.token_hex(16), _prompt_digest(request), cache, senders)

    @classmethod
    def parse(cls, params: dict[str, Any]) -> "Ticket":
        fields = params.get("tensorwire")
        if not isinstance(fields, dict):
            raise Refused("kv_transfer_params has no `tensorwire` object; pass on prefill's own")
        for name, digits in (("secret", 32), ("prompt", 64)):
            if not _is_hex(fields.get(name), digits):
                raise Refused(f"kv_transfer_params: `{name}` must be {digits} hexadecimal digits")
        cache = fields.get("cache")
        if not (
            isinstance(cache, dict)
            and len(cache) <= FIELDS_MAX
            and all(
                isinstance(s, str) and len(s) <= FIELD_CHARS_MAX for s in (*cache, *cache.values())
            )
        ):
            raise Refused(
                f"kv_transfer_params: `cache` must be an object of at most {FIELDS_MAX} strings, "
                f"of at most {FIELD_CHARS_MAX} characters"
            )
        senders = fields.get("senders")
        if not (
            isinstance(senders, list)
            and 0 < len(senders) <= SENDERS_MAX
            and all(_is_hex(sender, 16) for sender in senders)
            and len(set(senders)) == len(senders)
        ):
            raise Refused(
                f"kv_transfer_params: `senders` must be a list of 1 to {SENDERS_MAX} different "
                "ids, of 16 hexadecimal digits"
            )
        return cls(fields["secret"], fields["prompt"], cache, senders)

    def params(self) -> dict[str, Any]:
        # vLLM itself reads the flag, and then tells the connector of a request that it rejects.
        return {"do_remote_prefill": True, "tensorwire": asdict(self)}

    @property
    def key(self) -> str:
        whole = json.dumps(asdict(self), sort_keys=True)
        return "vllm/" + hashlib.sha256(whole.encode()).hexdigest()

    def check(self, request: Any, cache: dict[str, str]) -> None:
        """Raises unless these are the blocks that this engine would compute for the request."""
        differences = [
            f"{name!r} is {self.cache.get(name)!r} on prefill and {cache.get(name)!r} here"
            for name in cache | self.cache
            if self.cache.get(name) != cache.get(name)
        ]
        if differences:
            raise Refused("the two sides differ: " + "; ".join(differences))
        if self.prompt != _prompt_digest(request):
            raise Refused("the prompt, its media or its LoRA adapter differs from prefill's")


def _is_hex(value: object, digits: int) -> bool:
    return isinstance(value, str) and bool(re.fullmatch(f"[0-9a-f]{{{digits}}}", value))


def _prompt_digest(request: Any) -> str:
    """Covers all of a request that its blocks depend on."""
    tokens = array("q", request.prompt_token_ids or ())
    others = (
        len(tokens),
        request.prompt_is_token_ids,
        request.lora_request and request.lora_request.lora_name,
        [(m.identifier, m.mm_position.offset, m.mm_position.length) for m in request.mm_features],
    )
    digest = hashlib.sha256(json.dumps(others).encode())
    digest.update(tokens)
    if request.prompt_embeds is not None:
        digest.update(tw.raw(request.prompt_embeds).tobytes())
    return digest.hexdigest()
