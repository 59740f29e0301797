#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
set -euo pipefail
source "$(dirname "$0")/setup.sh" dev
python -m pytest "$@"
