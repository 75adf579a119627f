"""The sweep: sizes drawn anew for each run, each timed beside the fastest peer."""
