"""The sweep's tables. A new one is a module here with a `contest.Table`, and an entry below."""

from bench.sweep.tables import command, reads, reads_c, store

TABLES = (reads.TABLE, reads_c.TABLE, store.TABLE, command.TABLE)
