"""Tests that import vLLM. Their names keep them out of the suite: `test_vllm.py` runs them."""
