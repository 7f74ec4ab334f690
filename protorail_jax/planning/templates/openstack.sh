# OpenStack: needs an administrator's credentials. Hosts are the names of the compute services.
# A listing has the hypervisors' names, which may add a domain to those.
domain=
compute() { openstack --os-compute-api-version 2.56 server "$@"; }
field() { compute show -f value -c "$1" -- "${id:-$vm}"; }

locate() {
  # Telemetry from libvirt names a VM by its domain.
  if [[ -z $id && $vm =~ (^|/)(instance-[0-9a-f]{8})$ ]]; then
    id=$(compute list --all-projects "--instance-name=${BASH_REMATCH[2]}" -f value -c ID) || fail "it cannot be read"
  fi
  host=$(field OS-EXT-SRV-ATTR:host) || fail "it was not found; give its UUID as unique_id in --inventory"
  for name in "${from:-}" "$to"; do
    if [[ $name == "$host".* ]]; then domain=${name#"$host"}; fi
  done
}

settled() {
  task=$(field OS-EXT-STS:task_state) && status=$(field status) || fail "its state cannot be read"
  [[ $status != ERROR ]] || fail "it is in the state ERROR"
  [[ ${task:-None} == None && $status != MIGRATING && $status != RESIZE ]]
}

migrate() {
  await settled
  local live=--live-migration
  if [[ $status == SHUTOFF ]]; then live=; fi
  compute migrate $live "--host=${to%"$domain"}" -- "${id:-$vm}" || fail "the migration was refused"
  await settled
  if [[ $status == VERIFY_RESIZE ]]; then
    compute migration confirm -- "${id:-$vm}" || fail "the cold migration was not confirmed"
    await confirmed
  fi
}

confirmed() { settled && [[ $status != VERIFY_RESIZE ]]; }

residents() { compute list --all-projects "--host=${1%"$domain"}" -f value -c ID -c Name; }
