# Sourced by demo.sh and test.sh: makes .venv, installs the given extras, and activates it.
# Usage: source scripts/setup.sh EXTRAS

cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
source .venv/bin/activate

# The release that the tests run on. A torch that is already in .venv is kept.
python -m pip show --quiet torch 2>/dev/null || python -m pip install --quiet torch==2.13.0

# With a GPU, add the CuPy that matches torch's CUDA.
cuda_extra=$(python -W ignore -c '
import torch
if torch.cuda.is_available() and torch.version.cuda:
    print(",cuda" + torch.version.cuda.split(".")[0])')
python -m pip install --quiet --editable ".[$1$cuda_extra]"
