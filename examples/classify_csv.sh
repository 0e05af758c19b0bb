#!/usr/bin/env bash
# Labels each review in reviews.csv: classify_csv.sh MODEL OUTPUT.csv
# It uses the service at BATCHMILL_URL or BATCHMILL_REDIS_URL if one is set, and else runs the
# model here.
set -euo pipefail
model=${1:?give a model} output=${2:?give an output file}
here=$(dirname "$0")

job=(
    "$here/reviews.csv" --model "$model" --id-column 'Review ID'
    --prompt 'Classify this review of the {{ product_name }}: {{ review }}'
    --schema "$here/sentiment.schema.json"
)

if [ -n "${BATCHMILL_URL:-}${BATCHMILL_REDIS_URL:-}" ]; then
    batch=$(batchmill submit "${job[@]}")
    batchmill results "$batch" --follow -o "$output"
else
    batchmill run "${job[@]}" -o "$output"
fi
