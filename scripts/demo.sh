#!/usr/bin/env bash
# Sets up .venv, packs a small chat model, compares it with the original and asks it a question.
# Uses the GPU if there is one. Usage: scripts/demo.sh [QUESTION]
set -euo pipefail
source "$(dirname "$0")/setup.sh" hf,cpu

model=HuggingFaceTB/SmolLM2-135M-Instruct
packed=models/SmolLM2-135M-Instruct
question=${1:-"Why is the sky blue?"}

bitlinear pack "$model" "$packed" --force
echo
bitlinear compare "$model" "$packed" --html "$packed.html"
printf '\n> %s\n' "$question"
bitlinear generate "$packed" "$question" --max-new-tokens 96
echo
echo "The packed model is in $packed, and this comparison, with plots, in $packed.html"
