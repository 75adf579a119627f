"""The two halves of the vLLM connector. They import nothing from vLLM; `tensorwire.vllm` does."""
