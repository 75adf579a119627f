"""What the machine can do with no library in the way."""

from bench.contender import Contender, Programs

THREADS = ("1", "2")


def contenders(programs: Programs) -> list[Contender]:
    loopback = programs.worker("loopback")
    return [
        Contender(
            "copy",
            "Limit: copy in one process",
            "limit",
            {
                f"{mode} x{count}": [programs.worker("copy"), "--mode", mode, "--threads", count]
                for mode in ("memcpy", "non-temporal", "prefetching")
                for count in THREADS
            },
        ),
        Contender(
            "readv",
            "Limit: `process_vm_readv`",
            "limit",
            {f"x{count}": [programs.worker("readv"), "--threads", count] for count in THREADS},
        ),
        Contender(
            "loopback",
            "Limit: bare TCP on loopback",
            "limit",
            {
                f"{mode} x{count}": [loopback, "--mode", mode, "--threads", count]
                for mode in ("writev", "splice")
                for count in THREADS
            },
        ),
    ]
