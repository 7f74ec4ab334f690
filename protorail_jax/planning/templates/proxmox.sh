# Proxmox VE: run it as root on a node of the cluster. A VM is qemu/100, lxc/100, 100 or a guest's name.
# A running container is restarted by its migration, so that needs RESTART_CONTAINERS=1.
# A guest with local disks needs WITH_LOCAL_DISKS=1, which copies them; the plan has not checked the storage.
guests() { pvesh get /cluster/resources --type vm --output-format json; }
json() { perl -MJSON::PP -e 'my $got = JSON::PP->new->decode(do { local $/; <STDIN> });' -e "$1" -- "${2:-}"; }

# The last checks read the cluster once.
snapshot=
checks_begin() { snapshot=$(guests) || fail "the cluster cannot be read"; }

locate() {
  local found
  found=$(json 'my $vm = $ARGV[0];
    my @found = grep { $vm =~ m{(^|/)\Q$_->{id}\E\z} or $vm eq $_->{vmid} } @$got;
    @found = grep { $vm eq ($_->{name} // "") } @$got unless @found;
    @found == 1 or exit 1;
    print join " ", @{$found[0]}{qw(id status node)}, $found[0]{hastate} // "none"' "$vm" <<<"${snapshot:-$(guests)}") ||
    fail "not exactly one guest has that name"
  read -r guest status host ha <<<"$found"
}

residents() {
  json 'print "$_->{id} ", $_->{name} // "", "\n" for grep { lc $_->{node} eq lc $ARGV[0] } @$got' "${1%%.*}" <<<"$snapshot"
}

# pvesh exits with 0 even if its task fails, so the task's status decides. Without one, its log does.
task_ended() {
  local state
  state=$(pvesh get "/nodes/$source/tasks/$task/status" --output-format json |
    json 'print ref $got ne "HASH" ? "" : ($got->{status} // "") eq "running" ? "running" : $got->{exitstatus} // ""') || state=
  case $state in
  running) return 1 ;;
  OK | WARNINGS*) ;;
  "") ! grep -qiE 'failed|aborted|error' <<<"$log" || fail "the task failed; see its log above" ;;
  *) fail "the task failed: $state" ;;
  esac
}

# A guest under HA is migrated after the command has returned.
arrived() {
  local ha_before=$ha
  locate
  [[ $ha != error ]] || fail "HA has put it in the state error"
  if ! same "$host" "$to"; then
    [[ $ha_before != migrate || $ha == migrate ]] || fail "HA gave the migration up; see the node's tasks"
    return 1
  fi
  pvesh get "/nodes/$host/$guest/config" --output-format json | json 'exit !!$got->{lock}'
}

migrate() {
  local how=()
  if [[ $guest == qemu/* && ${WITH_LOCAL_DISKS:-0} == 1 ]]; then how=(--with-local-disks 1); fi
  if [[ $status == running && $guest == qemu/* ]]; then
    how+=(--online 1)
  elif [[ $status == running ]]; then
    [[ ${RESTART_CONTAINERS:-0} == 1 ]] || fail "it is a container, and would restart; set RESTART_CONTAINERS=1"
    how=(--restart 1)
  fi
  source=$host
  # A node's name has no domain, and its letter case counts.
  node=$(json 'print +(grep { lc eq lc $ARGV[0] } map({ $_->{node} } @$got), $ARGV[0])[0]' "${to%%.*}" <<<"$(guests)")
  log=$(pvesh create "/nodes/$source/$guest/migrate" "--target=$node" "${how[@]}" 2>&1) ||
    fail "the migration was refused: $log"
  printf '%s\n' "$log"
  task=$(grep -oE 'UPID:[^" ]+' <<<"$log" | tail -n 1) || task=
  if [[ $task ]]; then await task_ended; fi
  await arrived
}
