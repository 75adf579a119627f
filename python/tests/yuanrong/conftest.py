"""Fixtures: clients in this process, and clients in processes of their own."""

import textwrap
from pathlib import Path

import pytest
from callers import connect

from tensorwire.compat.yuanrong import DsTensorClient, HeteroClient, KVClient

PRELUDE = f"""
sys.path.insert(0, {str(Path(__file__).parent)!r})
from callers import *
from tensorwire.compat.yuanrong import *
client = connect(address)

def meet(line):
    print(line)
    sys.stdin.readline()
"""


@pytest.fixture
def new_client(node):
    made = []

    def make(kind=DsTensorClient, address=node.address, **options):
        made.append(connect(address, kind, **options))
        return made[-1]

    yield make
    for client in made:
        client.close()


@pytest.fixture
def client(new_client):
    return new_client()


@pytest.fixture
def other(new_client):
    return new_client()


@pytest.fixture
def hetero(new_client):
    return new_client(HeteroClient)


@pytest.fixture
def kv(new_client):
    return new_client(KVClient)


@pytest.fixture
def process(script):
    """Starts a script that has a `client`. Its `meet(line)` pairs with `expect` and `tell`."""
    return lambda source: script(PRELUDE + textwrap.dedent(source))
