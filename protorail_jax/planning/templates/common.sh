#!/usr/bin/env bash
# Written by `protorail plan`; review it beside moves.csv. It migrates one VM at a time, waits for each,
# and stops at the first failure. It can be run again: a step that is already done is passed over.
# At the end it checks where every VM is, and that each freed host is empty.
set -euo pipefail
POLL_SECONDS=${POLL_SECONDS:-5}
MOST_POLLS=${MOST_POLLS:-720}
faults=0 unseen=0 moved=$'\n'

fail() {
  printf 'Stopped at step %s, %s: %s\n' "$number" "$vm" "$1" >&2
  exit 1
}

# Runs a command until it succeeds.
await() {
  for ((polls = 0; polls < MOST_POLLS; polls++)); do
    if "$@"; then return; fi
    sleep "$POLL_SECONDS"
  done
  fail "the migration has not ended in time"
}

# Names of hosts match in any letter case, and with or without a domain.
same() {
  local one two
  one=$(tr '[:upper:]' '[:lower:]' <<<"$1") two=$(tr '[:upper:]' '[:lower:]' <<<"$2")
  [[ $one == "$two" || $one == "$two".* || $two == "$one".* ]]
}

# Any further arguments are the VM's other hosts in this plan, where a run that stopped may have left it.
step() {
  number=$1 vm=$2 id=$3 from=$4 to=$5
  shift 5
  moved+=$vm$'\n'
  locate
  if ! same "$host" "$from"; then
    for other in "$to" "$@"; do
      if same "$host" "$other"; then return; fi
    done
    fail "it is on $host, not on $from; plan again"
  fi
  printf 'Step %s: %s from %s to %s\n' "$number" "$vm" "$from" "$to"
  migrate
  locate
  same "$host" "$to" || fail "it is on $host after the migration, not on $to"
}

resized() {
  [[ ${RESIZED:-} == 1 ]] && return
  echo "The plan counts on smaller sizes for $1 VMs. Shrink them, and run this with RESIZED=1. Enlarge any VM only afterwards." >&2
  exit 1
}

# What a platform may replace.
checks_begin() { :; }
templates() { :; }

# A balancer or HA may send a VM back some seconds after its step.
settle() {
  for _ in 1 2 3 4 5 6; do sleep "$POLL_SECONDS"; done
  number=last
  checks_begin
}

fault() {
  printf 'Check failed: %s\n' "$1" >&2
  faults=$((faults + 1))
}

expect() {
  vm=$1 id=$2 to=$3
  if ! host=$(locate 2>/dev/null && printf %s "$host"); then
    if [[ $moved == *$'\n'"$vm"$'\n'* ]]; then fault "$vm was not found." && return; fi
    printf 'Not checked: %s was not found.\n' "$vm" >&2 # it may have been deleted since
    unseen=$((unseen + 1))
  elif ! same "$host" "$to"; then
    fault "$vm is on $host, not on $to."
  fi
}

# Any further arguments are the host's agents, which go away with it.
expect_empty() {
  local empty=$1 left guest agent
  shift
  left=$(residents "$empty") || { fault "the VMs on $empty cannot be read." && return; }
  while IFS= read -r guest; do
    for agent in "" "$@"; do
      # A guest is listed by its id, then its name.
      if [[ ${guest#* } == "$agent" || /$agent == */"${guest%% *}" ]]; then continue 2; fi
    done
    fault "$empty still has $guest."
  done <<<"$left"
}

finish() {
  if ((faults)); then
    echo "The cluster is not as planned. Switch no host off; mend the above, or plan again." >&2
    exit 1
  fi
  if ((unseen)); then
    echo "The moves are done and checked. Not found, of the VMs that were to stay: $unseen; see above."
  else
    echo "Done, and checked."
  fi
}
