"""`fetch_state_dict` leaves a module as `load_state_dict` would."""

import copy
import dataclasses

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import tensorwire as tw
from tensorwire.torch import fetch_state_dict, publish_state_dict

pytestmark = [pytest.mark.torch, pytest.mark.filterwarnings("ignore")]


class Fused(nn.Module):
    """One weight, saved as two copies."""

    def __init__(self):
        super().__init__()
        self.both = nn.Parameter(torch.rand(4, 2, 3))
        self.register_state_dict_post_hook(split)
        self.register_load_state_dict_pre_hook(fuse)


def split(module, state, prefix, _):
    for name, part in zip("ab", state.pop(prefix + "both").unbind(1), strict=True):
        state[prefix + name] = part.contiguous()


def fuse(module, state, prefix, *_):
    state[prefix + "both"] = torch.stack([state.pop(prefix + name) for name in "ab"], 1)


def clone_all(module, state, *_):
    state.update({name: tensor.clone() for name, tensor in state.items()})


def cloning():
    module = nn.Linear(3, 3)
    module.register_state_dict_post_hook(clone_all)
    return module


class Averaging(nn.Linear):
    """What it loads depends on what it held."""

    def __init__(self):
        super().__init__(3, 3)

    def _load_from_state_dict(self, state, prefix, *rest):
        state[prefix + "weight"] = (state[prefix + "weight"] + self.weight.detach()) / 2
        super()._load_from_state_dict(state, prefix, *rest)


def double(module, _):
    module.weight.data *= 2


def doubling():
    module = nn.Linear(3, 3)
    module.register_load_state_dict_post_hook(double)
    return module


@dataclasses.dataclass
class Recipe:
    scale: float


class WithExtra(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


class Growing(nn.Module):
    """It makes its buffer when it first gets one."""

    def __init__(self, size):
        super().__init__()
        self.register_buffer("table", torch.rand(size) if size else None)

    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty_like(state[prefix + "table"])
        super()._load_from_state_dict(state, prefix, *rest)


def holding(**buffers):
    module = nn.Module()
    for name, tensor in buffers.items():
        module.register_buffer(name, tensor)
    return module


def with_views():
    weight = torch.rand(4, 6)
    parts = {"row": weight[1], "odd": weight[:, 1::2], "one": weight[:1, 2]}
    return holding(weight=weight, transposed=weight.t(), **parts)


def with_conjugates():
    basis, alone = (torch.rand(3, 3, dtype=torch.complex64) for _ in range(2))
    conjugates = {"conjugate": basis.conj(), "adjoint": basis.mH, "negated": basis.conj().imag}
    return holding(basis=basis, alone=alone.conj(), **conjugates)


def quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 4)))


def dump(module):
    """Everything that the module keeps, as plain values."""

    def plain(value):
        if isinstance(value, torch.Tensor):
            dense = value.dequantize() if value.is_quantized else value.to_dense()
            return dense.dtype, dense.resolve_conj().resolve_neg().tolist()
        return [plain(item) for item in value] if isinstance(value, tuple) else value

    kept = {**module.state_dict(), **dict(module.named_parameters())}
    return {name: plain(value) for name, value in kept.items()}


PAIRS = {
    "fused": (Fused, Fused),
    "cloning": (cloning, cloning),
    "averaging": (Averaging, Averaging),
    "post hook": (doubling, doubling),
    "extra dict": (lambda: WithExtra({"step": 7, "of": [1.5]}), lambda: WithExtra(None)),
    "extra class": (lambda: WithExtra(Recipe(2.0)), lambda: WithExtra(Recipe(1.0))),
    "extra tensor": (lambda: WithExtra(torch.rand(5)), lambda: WithExtra(torch.rand(2))),
    "resized": (lambda: Growing(5), lambda: Growing(2)),
    "unborn": (lambda: Growing(5), lambda: Growing(0)),
    "lazy": (lambda: nn.Linear(3, 2), lambda: nn.LazyLinear(2)),
    "sparse": (lambda: holding(s=torch.rand(3).to_sparse()),) * 2,
    "quantized": (quantized, quantized),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(3, 3)),) * 2,
    "scripted": (lambda: torch.jit.script(nn.BatchNorm1d(3)),) * 2,
    "shared placeholder": (
        lambda: nn.Sequential(WithExtra(torch.rand(2)), WithExtra(torch.rand(2))),
        lambda: nn.Sequential(*map(WithExtra, [torch.zeros(2)] * 2)),
    ),
    "views": (with_views, with_views),
    "conjugates": (with_conjugates, with_conjugates),
}


@pytest.mark.parametrize("relay", [False, True])
@pytest.mark.parametrize("kind", PAIRS)
def test_the_module_ends_as_load_state_dict_leaves_it(node, owner, reader, kind, relay):
    def build(make, seed):
        torch.manual_seed(seed)
        return nn.Sequential(nn.Linear(2, 2), make())

    trainer, control = build(PAIRS[kind][0], 1), build(PAIRS[kind][1], 2)
    control.load_state_dict(copy.deepcopy(trainer.state_dict()))
    publish_state_dict(owner, trainer, version=1)
    # With relays, later readers show that nothing on offer was changed by loading.
    for _ in range(4 if relay else 1):
        replica = build(PAIRS[kind][1], 2)
        held = [p for p in replica.parameters() if not nn.parameter.is_lazy(p)]
        addresses = [parameter.data_ptr() for parameter in held]
        assert fetch_state_dict(reader, replica, strict=True, relay=relay).version == 1
        assert dump(replica) == dump(control)
        assert [parameter.data_ptr() for parameter in held] == addresses


def test_loaders_on_the_instance_and_on_wrappers_have_their_say(owner, reader):
    trainer, patched, wrapped = nn.Linear(2, 2), nn.Linear(2, 2), compiled(nn.Linear(2, 2))
    publish_state_dict(owner, trainer)
    load = patched.load_state_dict
    patched.load_state_dict = lambda state: load({name: 2 * t for name, t in state.items()})
    wrapped.register_load_state_dict_post_hook(double)
    for replica in (patched, wrapped):
        fetch_state_dict(reader, replica)
        assert torch.equal(replica.weight, 2 * trainer.weight)


def test_a_wrappers_own_parameter_moves_too(owner, reader):
    trainer, replica = (nn.DataParallel(nn.Linear(2, 2)) for _ in range(2))
    trainer.scale, replica.scale = nn.Parameter(torch.ones(1)), nn.Parameter(torch.zeros(1))
    publish_state_dict(owner, trainer)
    fetch_state_dict(reader, replica, strict=True)
    assert dump(replica) == dump(trainer)


def test_a_copy_that_nothing_loads_is_an_error(owner, reader):
    trainer, replica = Fused(), Fused()
    replica._load_state_dict_pre_hooks.clear()
    publish_state_dict(owner, trainer)
    with pytest.raises(tw.Mismatch, match="copy under 'a', which load_state_dict ignores"):
        fetch_state_dict(reader, replica)


def test_a_class_that_the_reader_does_not_know_is_not_loaded(owner, reader):
    publish_state_dict(owner, WithExtra(Recipe(2.0)))
    replica = WithExtra(None)
    with pytest.raises(tw.Unsupported, match=r"Recipe.*add_safe_globals"):
        fetch_state_dict(reader, replica)
    with torch.serialization.safe_globals([Recipe]):
        fetch_state_dict(reader, replica)
    assert replica.extra == Recipe(2.0)


def language_model(tied, hook=None):
    model = nn.ModuleDict({"embed": nn.Embedding(8, 4), "head": nn.Linear(4, 8)})
    if tied:
        model["head"].weight = model["embed"].weight
    if hook:
        model.register_state_dict_post_hook(hook)
    return model


@pytest.mark.parametrize("hook", [None, clone_all])
def test_a_tie_of_what_differs_at_the_trainer_names_both(owner, reader, hook):
    trainer, replica = language_model(tied=False), language_model(tied=True, hook=hook)
    before = dump(replica)
    publish_state_dict(owner, trainer, version=1)
    with pytest.raises(tw.Mismatch, match=r"'embed\.weight' and 'head\.weight' are tied here"):
        fetch_state_dict(reader, replica)
    assert dump(replica) == before

    trainer["head"].weight.data.copy_(trainer["embed"].weight)
    publish_state_dict(owner, trainer, version=2)
    fetch_state_dict(reader, replica)
    assert dump(replica) == dump(trainer)


def test_a_view_of_what_differs_at_the_trainer_names_both(owner, reader):
    publish_state_dict(owner, {"all": torch.arange(4.0), "last": torch.zeros(1)})
    memory = torch.zeros(4)
    with pytest.raises(tw.Mismatch, match="'all' and 'last'"):
        fetch_state_dict(reader, {"all": memory, "last": memory[3:]})


@pytest.mark.parametrize("by_copy", [False, True])
def test_expanded_buffers_are_taken_unless_their_entries_differ(owner, reader, by_copy):
    trainer, replica = (holding(ids=torch.rand(1, 5).expand(3, 5)) for _ in range(2))
    publish_state_dict(owner, trainer, version=1, copy=by_copy)
    fetch_state_dict(reader, replica)
    assert torch.equal(replica.ids, trainer.ids)
    assert replica.ids.stride(0) == 0
    publish_state_dict(owner, holding(ids=torch.rand(3, 5)), version=2)
    with pytest.raises(tw.Mismatch, match="'ids' is expanded here"):
        fetch_state_dict(reader, replica)


@pytest.mark.parametrize("by_copy", [False, True])
def test_a_conjugate_travels_as_its_values_and_is_no_tie(owner, reader, by_copy):
    trainer = with_conjugates().state_dict()
    publish_state_dict(owner, trainer, copy=by_copy)
    replica = {name: torch.zeros_like(tensor) for name, tensor in trainer.items()}
    fetch_state_dict(reader, replica)
    assert all(torch.equal(replica[name], tensor) for name, tensor in trainer.items())
    with pytest.raises(tw.Mismatch, match="'basis' and 'conjugate' are tied here"):
        fetch_state_dict(reader, dict.fromkeys(["basis", "conjugate"], replica["basis"]))

    memory = torch.rand(2, dtype=torch.complex64)
    publish_state_dict(owner, {"a": memory, "b": memory}, version=1, copy=by_copy)
    memory = torch.zeros_like(memory)
    with pytest.raises(tw.Mismatch, match="'a' and 'b' are tied here"):
        fetch_state_dict(reader, {"a": memory, "b": memory.conj()})


def compiled(module):
    return torch.compile(module, backend="eager")


WRAPPERS = {
    "compiled": compiled,
    "compiled inside": lambda m: nn.Sequential(checkpoint_wrapper(compiled(m[0])), m[1]),
    "data parallel": lambda m: compiled(nn.DataParallel(m)),
    "state dict": lambda m: compiled(m[0:1]).state_dict() | {"1.module.x": m[1].module.x},
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_wrappers_do_not_change_the_names(owner, reader, wrapper):
    def model():
        return nn.Sequential(nn.Linear(3, 3), nn.ModuleDict({"module": holding(x=torch.rand(1))}))

    trainer, replica, wrap = model(), model(), WRAPPERS[wrapper]
    publish_state_dict(owner, wrap(trainer))
    assert [stat.key for stat in reader.list()] == ["0.bias", "0.weight", "1.module.x"]
    fetch_state_dict(reader, wrap(replica), strict=True)
    assert dump(replica) == dump(trainer)
