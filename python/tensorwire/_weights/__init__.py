"""The parts of `tensorwire.torch`."""
