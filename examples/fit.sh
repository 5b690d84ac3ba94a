#!/bin/sh
# Fits a line to the first of Anscombe's four data sets, with curl, jq and nothing else.
set -eu
url="${GRADWIRE_URL:-http://localhost:8750}/v1/sessions/anscombe-curl"
points='[[10,8.04],[8,6.95],[13,7.58],[9,8.81],[11,8.33],[14,9.96],[6,7.24],[4,4.26],[12,10.84],[7,4.82],[5,5.68]]'

call() { curl -sS --fail-with-body -H "Authorization: Bearer ${GRADWIRE_API_KEY:-}" "$@"; }

call -o /dev/null -X PUT "$url?if_exists=replace" -d '{
  "optimizer": {"name": "sgd", "lr": 0.12, "momentum": 0.4},
  "parameters": {"level": 0, "slope": 0}}'
reply=$(call "$url/parameters")

for _ in $(seq 30); do
  # The gradient of the mean squared error of y = level + slope * (x - 9).
  body=$(echo "$reply" | jq --argjson points "$points" '
    .parameters as $p
    | [$points[] | {x: (.[0] - 9), error: ($p.level + $p.slope * (.[0] - 9) - .[1])}]
    | {gradients: {level: (map(2 * .error) | add / length), slope: (map(2 * .error * .x) | add / length)}}')
  reply=$(call "$url/step" -d "$body")
done

echo "$reply" | jq -c '.parameters | {intercept: (.level - 9 * .slope), slope}'
