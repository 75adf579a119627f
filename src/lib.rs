//! A tensor data plane: move tensors between processes by name.
