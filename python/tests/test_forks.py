"""A forked child, such as a DataLoader's worker, and the arrays that it inherits."""

import textwrap

import pytest

import tensorwire as tw

# One that a fork copies, and one that it shares.
both_sizes = pytest.mark.parametrize("size", [300_000, 17 << 20])

PRELUDE = """
import os, warnings
warnings.simplefilter("ignore", DeprecationWarning)  # fork with threads
peer = tw.connect(address)

def start_child(arrays):
    '''When told, it checks that they hold 7s and overwrites them.'''
    told, tell = os.pipe()
    if (pid := os.fork()) == 0:
        os.read(told, 1)
        is_right = all((array == 7).all() for array in arrays)
        for array in arrays:
            if array.flags.writeable:
                array[:] = 9
        print("right" if is_right else "wrong", flush=True)
        os._exit(0)
    return pid, tell

def finish_child(pid, tell):
    os.write(tell, b".")
    assert os.waitpid(pid, 0)[1] == 0
"""


@pytest.fixture
def node(own_settings):
    with tw.Node(store="40MiB") as node:
        yield node


@pytest.fixture
def parent(script):
    return lambda source: script(PRELUDE + textwrap.dedent(source))


@both_sizes
def test_a_child_reads_every_kind_of_array_and_writes_only_its_own(parent, size):
    output = parent(f"""
        peer.put({{"a": np.full({size}, 7, "uint8")}})
        slots, pool = peer.create({{"b": {size}}}), tw.Pool({size})
        tensors = [tw.empty({size}, "uint8"), pool.empty({size}, "uint8"), slots["b"]]
        for tensor in tensors:
            tensor.numpy()[:] = 7
        arrays = [t.numpy() for t in (*tensors, peer.get(["a"])["a"], peer.pin(["a"])["a"])]
        finish_child(*start_child(arrays))
        slots.commit()
        assert all((np.asarray(a) == 7).all() for a in (*arrays, *peer.get(["a", "b"]).values()))
    """).finish()
    assert output == "right\n"


@both_sizes
def test_a_child_does_not_see_what_takes_the_place_of_its_arrays(parent, size):
    output = parent(f"""
        peer.put({{"a": np.full({size}, 7, "uint8")}})
        child = start_child([peer.get(["a"])["a"].numpy(), peer.pin(["a"])["a"].numpy()])
        peer.delete(["a"])
        peer.put({{"b": np.full({size}, 8, "uint8")}})
        later = peer.get(["b"])["b"].numpy()
        finish_child(*child)
        assert (later == 8).all()
        peer.put({{"needs the first room": np.zeros({size}, "uint8")}})
    """).finish()
    assert output == "right\n"


def test_a_child_keeps_its_pin_after_its_parent_is_killed(parent, owner):
    owner.put({"a": b"\7" * (21 << 20)}, evictable=True)
    process = parent("""
        array = peer.pin(["a"])["a"].numpy()
        if os.fork() == 0:
            input()
            print(array.min(), array.max())
            os._exit(0)
        os.kill(os.getpid(), 9)
    """)
    process.process.wait()
    with pytest.raises(tw.OutOfMemory):
        owner.put({"b": bytes(21 << 20)}, wait=0.2)
    assert process.finish(-9, "\n") == "7 7\n"
    owner.put({"b": bytes(21 << 20)})


def test_a_child_that_runs_another_program_holds_nothing(parent):
    parent("""
        import subprocess
        peer.put({"a": bytes(21 << 20)}, evictable=True)
        with peer.pin(["a"]):
            cat = subprocess.Popen(["cat"], stdin=subprocess.PIPE, preexec_fn=int)
        peer.put({"b": bytes(21 << 20)})
        cat.communicate()
        assert cat.returncode == 0
    """).finish()
