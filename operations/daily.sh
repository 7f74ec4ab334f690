#!/bin/sh
# One day of the scheduled job, run in the folder that keeps its state. It changes no cluster.
# It exits 3 when --strict withholds the rates, and the last files then stay.
set -eu
settings=$(dirname "$0")

# Weekly, or after `rm model/config.json`. It keeps the last model's kinds and their names.
# A train that fails leaves the last checkpoint to go on with, and is tried again the next day.
if [ -z "$(find model/config.json -mtime -7 2>/dev/null)" ]; then
  last=""
  [ ! -d model/checkpoint ] || last=--checkpoint=model
  protorail train --flagfile="$settings/site.flags" --flagfile="$settings/train.flags" --out=model $last ||
    [ -d model/checkpoint ]
fi

kubectl get virtualmachines,limitranges -A -o json >cluster.json
[ ! -f rates/cpu.rates.csv ] || set -- --previous=rates/cpu.rates.csv "$@"
rm -f run.prom
status=0
protorail recommend --flagfile="$settings/site.flags" --flagfile="$settings/recommend.flags" \
  --checkpoint=model --manifests=cluster.json --out=rates/cpu.yaml --metrics=run.prom --strict "$@" || status=$?

if [ -n "${PUSHGATEWAY:-}" ] && [ -f run.prom ]; then
  curl --fail --silent --show-error -X PUT --data-binary @run.prom "$PUSHGATEWAY/metrics/job/protorail" || true
fi
exit "$status"
