#!/usr/bin/env bash
# Tests the vLLM plugin in the active Python environment, which must have vLLM's CPU build.
# Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python -c "import vllm"
python -m pip install --quiet --editable ".[hf,cpu,gguf]" hypothesis openai peft pytest

# Everything stays on this machine. The tests send functions to the workers, and read the errors
# of an engine in their own process.
export VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo
export VLLM_ALLOW_INSECURE_SERIALIZATION=1 VLLM_ENABLE_V1_MULTIPROCESSING=0
export VLLM_CPU_OMP_THREADS_BIND=nobind PYTHONPATH=$PWD/tests/integrations
python -m pytest tests/integrations/test_vllm.py "$@"
