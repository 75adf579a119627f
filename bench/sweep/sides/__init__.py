"""The processes that a `Crew` starts: a module for each library and table."""
