"""Drop-in replacements for the clients of other systems, built on the public API."""
