"""The rows of the table. Each module here adds its own, through `contenders(programs)`."""

import importlib
import pkgutil
from typing import get_args

from bench.contender import Contender, Kind, Programs


def all_contenders(programs: Programs) -> list[Contender]:
    found: list[Contender] = []
    for module in pkgutil.iter_modules(__path__):
        found += importlib.import_module(f"{__name__}.{module.name}").contenders(programs)
    return sorted(found, key=lambda contender: get_args(Kind).index(contender.kind))
