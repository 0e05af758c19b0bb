#!/usr/bin/env bash
# Labels each review in reviews.csv: classify_csv.sh MODEL OUTPUT.csv
# It uses the service at BATCHMILL_REDIS_URL if that is set, and else runs the model here.
set -euo pipefail
model=${1:?give a model} output=${2:?give an output file}
here=$(dirname "$0")

job=(
    "$here/reviews.csv" --model "$model" --id-column 'Review ID'
    --system 'Classify the review. Answer in JSON, with "sentiment" and "wants_refund".'
    --prompt 'A review of the {{ product_name }}: {{ review }}'
    --schema "$here/sentiment.schema.json" --set temperature=0 --set max_tokens=64
)

if [ -n "${BATCHMILL_REDIS_URL:-}" ]; then
    batch=$(batchmill submit "${job[@]}")
    batchmill results "$batch" --follow -o "$output"
else
    batchmill run "${job[@]}" -o "$output"
fi
