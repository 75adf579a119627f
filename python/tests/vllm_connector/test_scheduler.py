"""The connector's decisions, and what it makes of a client's parameters."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from engines import BLOCK, CACHE, SENDERS, admit, consumer, prefill, producer, request

from tensorwire._vllm import scheduler as scheduler_module
from tensorwire._vllm.scheduler import Plan, Transfer

LENGTH, IDS = 3 * BLOCK + 5, [7, 2, 9, 4]


@pytest.fixture
def params():
    return json.loads(json.dumps(prefill(LENGTH, IDS)[0]))


def key_of(params):
    return admit(consumer(), request(LENGTH, params), IDS).loads[0].key


@pytest.mark.parametrize(("length", "blocks"), [(2, 1), (BLOCK, 1), (BLOCK + 1, 1), (BLOCK + 2, 2)])
def test_the_blocks_of_all_tokens_but_the_last_are_handed_over(length, blocks):
    params, plan = prefill(length, IDS)
    (send,) = plan.sends
    asked = request(length, params)
    assert (send.ids, send.first, send.total) == (IDS[:blocks], 0, blocks)
    load = Transfer(asked.request_id, send.key, SENDERS, [1, 3][:blocks], 0, blocks)
    assert admit(consumer(), asked, [1, 3]) == Plan(loads=[load])


def test_after_a_prefix_hit_only_the_tail_is_claimed_and_loaded(params):
    scheduler, asked = consumer(), request(LENGTH, params)
    scheduler.add(asked)
    assert scheduler.loadable_tokens(asked, 0) == LENGTH - 1
    assert scheduler.loadable_tokens(asked, 2 * BLOCK) == BLOCK + 4
    scheduler.allocated(asked, IDS, BLOCK + 4)
    (load,) = scheduler.take_plan().loads
    assert (load.ids, load.first, load.total) == (IDS[2:], 2, 4)


def test_a_whole_prefix_hit_skips():
    params, plan = prefill(BLOCK + 1, IDS)
    assert admit(consumer(), request(BLOCK + 1, params), IDS, BLOCK) == Plan(
        skips={plan.sends[0].key: SENDERS}
    )


def test_a_request_that_ends_before_it_has_blocks_skips(params):
    scheduler, stand_in = consumer(), request(1, params)
    scheduler.add(stand_in)
    assert scheduler.finished(stand_in, [], well=False) is None
    assert scheduler.take_plan() == Plan(skips={key_of(params): SENDERS})


def test_a_stand_in_for_a_request_that_has_begun_to_load_does_nothing(params):
    scheduler, stand_in = consumer(), request(1, params)
    admit(scheduler, request(LENGTH, params), IDS)
    scheduler.add(stand_in)
    scheduler.finished(stand_in, [], well=False)
    assert scheduler.take_plan() == Plan()


def test_a_request_that_is_scheduled_again_is_computed(params):
    scheduler, asked = consumer(), request(LENGTH, params)
    admit(scheduler, asked, IDS)
    assert scheduler.loadable_tokens(asked, 0) == 0
    scheduler.allocated(asked, [], 0)
    assert scheduler.take_plan() == Plan()


def test_a_second_sample_waits_for_the_load_of_the_first(params):
    scheduler, first, second = consumer(), request(LENGTH, params), request(LENGTH, params)
    admit(scheduler, first, IDS)
    scheduler.add(second)
    assert scheduler.loadable_tokens(second, 0) is None
    scheduler.allocated(first, [], 0)
    assert scheduler.loadable_tokens(second, 3 * BLOCK) == 0


def test_only_the_newest_used_tickets_are_remembered(monkeypatch):
    monkeypatch.setattr(scheduler_module, "SPENT_KEYS_MAX", 2)
    scheduler, tickets = consumer(), [prefill(LENGTH, IDS)[0] for _ in range(3)]

    def loads(params):
        asked = request(LENGTH, params)
        plan = admit(scheduler, asked, IDS)
        scheduler.finished(asked, IDS, well=True)
        return len(plan.loads)

    assert [loads(tickets[n]) for n in (0, 1, 2, 2, 1, 0)] == [1, 1, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("role", "asked", "well"),
    [
        (producer, request(LENGTH, {"do_remote_decode": True}), False),
        (producer, request(LENGTH, {"do_remote_decode": True}, num_computed_tokens=BLOCK), True),
        (producer, request(1, {"do_remote_decode": True}), True),
        (producer, request(LENGTH, None), True),
        (producer, request(LENGTH, "do_remote_decode"), True),
        (consumer, request(LENGTH, {"do_remote_decode": True}), True),
    ],
)
def test_blocks_are_kept_only_for_a_whole_prompt_that_a_producer_was_asked_for(role, asked, well):
    scheduler = role()
    assert scheduler.finished(asked, IDS, well=well) is None
    assert scheduler.take_plan() == Plan()


def test_a_producer_loads_nothing(params):
    assert admit(producer(), request(LENGTH, params), IDS) == Plan()


def test_equal_prompts_get_different_keys_which_do_not_show_the_secret(params):
    assert key_of(params) != key_of(prefill(LENGTH, IDS)[0])
    assert params["tensorwire"]["secret"] not in key_of(params)


@pytest.mark.parametrize("field", CACHE)
def test_a_different_cache_is_refused_by_name_and_skipped(params, field):
    asked = request(LENGTH, params)
    reason = f"the two sides differ: '{field}' is '{CACHE[field]}' on prefill and '8' here"
    expected = Plan(skips={key_of(params): SENDERS}, refusals={asked.request_id: reason})
    assert admit(consumer(CACHE | {field: "8"}), asked, IDS) == expected


@pytest.mark.parametrize(
    "change",
    [
        {"prompt_token_ids": [*range(LENGTH - 1), 0]},
        {"lora_request": SimpleNamespace(lora_name="other")},
        {"prompt_embeds": np.ones((LENGTH, 4), np.float32)},
        {
            "mm_features": [
                SimpleNamespace(identifier="cat", mm_position=SimpleNamespace(offset=1, length=9))
            ]
        },
    ],
    ids=lambda change: next(iter(change)),
)
def test_a_ticket_serves_only_its_own_prompt(params, change):
    plan = admit(consumer(), request(LENGTH, params, **change), IDS)
    assert not plan.loads
    assert "differs from prefill's" in plan.refusals.popitem()[1]

    original, others = key_of(params), prefill(LENGTH, IDS, **change)[0]
    params["tensorwire"]["prompt"] = others["tensorwire"]["prompt"]
    assert admit(consumer(), request(LENGTH, params, **change), IDS).loads[0].key != original


def test_a_ticket_altered_to_suit_another_cache_names_another_key(params):
    original, cache = key_of(params), CACHE | {"model": "other"}
    params["tensorwire"]["cache"] = cache
    assert admit(consumer(cache), request(LENGTH, params), IDS).loads[0].key != original


@pytest.mark.parametrize("senders", [SENDERS[::-1], SENDERS[:1], [*SENDERS, "f" * 16]])
def test_a_ticket_with_other_senders_names_another_key(params, senders):
    original = key_of(params)
    params["tensorwire"]["senders"] = senders
    assert key_of(params) != original


@pytest.mark.parametrize(
    ("field", "value"),
    [
        *(("tensorwire", value) for value in (None, "x", [])),
        *(("secret", value) for value in (None, 7, "", "g" * 32, "0" * 32 + "\n", "\ud800")),
        ("prompt", "0" * 32),
        *(("cache", value) for value in (None, [], {"a": 1}, {"a": "x" * 4097})),
        ("cache", {str(n): "" for n in range(33)}),
        *(("senders", value) for value in (None, SENDERS[0], [], SENDERS * 2)),
        *(("senders", [value]) for value in (7, [], "A" * 16, "0" * 16 + "\n", "\ud800")),
        ("senders", [f"{n:016x}" for n in range(257)]),
    ],
    ids=lambda value: ascii(value)[:12],
)
def test_a_malformed_ticket_is_refused_by_name(params, field, value):
    (params if field == "tensorwire" else params["tensorwire"])[field] = value
    asked = request(LENGTH, params)
    plan = admit(consumer(), asked, IDS)
    assert f"`{field}`" in plan.refusals.pop(asked.request_id)
    assert plan == Plan()
