# Written by `protorail plan`; review it beside moves.csv. It migrates one VM at a time, waits for each,
# and stops at the first failure. It can be run again: a step that is already done is passed over.
# At the end it checks where every VM is, and that each freed host is empty.
# vSphere: run Connect-VIServer first, and set DRS to manual, or it will undo the moves.
$ErrorActionPreference = 'Stop'

# Names are compared here, since -Name would read * and [ ] as wildcards. Hyper-V has cmdlets of these names too.
$allVms = @(VMware.VimAutomation.Core\Get-VM)
$allHosts = @(VMware.VimAutomation.Core\Get-VMHost)
$templateNames = @()
$faults = @()
$moved = @()
$unseen = 0

# Names of hosts match in any letter case, and with or without a domain.
function Test-Host([string]$Name, [string[]]$Among) {
    [bool]($Among | Where-Object { "$_.".StartsWith("$Name.", 'OrdinalIgnoreCase') -or "$Name.".StartsWith("$_.", 'OrdinalIgnoreCase') })
}

function Find-Guest($Guests, [string]$Name, [string]$Id, [string[]]$Hosts) {
    $found = @($Guests | Where-Object { $_.Id -eq "VirtualMachine-$($Id -replace '^VirtualMachine-')" })
    if (-not $found) { $found = @($Guests | Where-Object { $_.Name -ceq $Name }) }
    if ($found.Count -gt 1) { $found = @($found | Where-Object { Test-Host (Get-HostName $_) $Hosts }) }
    $found
}

# A template names its host only by an id, which is unique within its vCenter.
function Get-HostName($Guest) {
    if ($Guest.VMHost) { return $Guest.VMHost.Name }
    $server = ("$($Guest.Uid)" -split '/')[1]
    ($allHosts | Where-Object { $_.Id -eq $Guest.HostId -and ("$($_.Uid)" -split '/')[1] -eq $server }).Name
}

function Get-Templates {
    if (Get-Command VMware.VimAutomation.Core\Get-Template -ErrorAction Ignore) { VMware.VimAutomation.Core\Get-Template }
}

function resized([string]$Count) {
    if ($env:RESIZED -ne '1') { throw "The plan counts on smaller sizes for $Count VMs. Shrink them, and set `$env:RESIZED = 1. Enlarge any VM only afterwards." }
}

function templates { $script:templateNames = $args }

# Any further arguments are the VM's other hosts in this plan, where a run that stopped may have left it.
function step([string]$Number, [string]$Name, [string]$Id, [string]$From, [string]$To) {
    $stop = "Stopped at step $Number, ${Name}:"
    $script:moved += $Name
    $planned = @($From, $To) + $args
    $guests = if ($Name -cin $templateNames) { @(Get-Templates) + $allVms } else { $allVms }
    $found = @(Find-Guest $guests $Name $Id $planned)
    $target = @($allHosts | Where-Object { $_.Name -eq $To })
    if (-not $target) { $target = @($allHosts | Where-Object { Test-Host $_.Name $To }) }
    if ($found.Count -ne 1) { throw "$stop not exactly one VM has that name" }
    if ($target.Count -ne 1) { throw "$stop not exactly one host is named $To" }

    $vm = $found[0]
    $isTemplate = -not $vm.VMHost
    if (-not $isTemplate) { $vm = VMware.VimAutomation.Core\Get-VM -Id $vm.Id | Where-Object { $_.Uid -eq $found[0].Uid } }
    $now = Get-HostName $vm
    if (-not (Test-Host $now $planned)) { throw "$stop it is on $now, not on $From; plan again" }
    if (-not (Test-Host $now $From)) { return }
    Write-Host "Step ${Number}: $Name from $From to $To"
    # A template changes its host only as a VM. Move-VM waits for its task, and fails if that does.
    if ($isTemplate) { $vm = VMware.VimAutomation.Core\Set-Template -Template $vm -ToVM -Confirm:$false }
    try {
        $now = (VMware.VimAutomation.Core\Move-VM -VM $vm -Destination $target[0] -Confirm:$false -ErrorAction Stop).VMHost.Name
    } finally {
        if ($isTemplate) { VMware.VimAutomation.Core\Set-VM -VM $vm -ToTemplate -Confirm:$false | Out-Null }
    }
    if (-not (Test-Host $now $To)) { throw "$stop it is on $now after the migration, not on $To" }
}

# DRS may send a VM back some seconds after its step.
function settle {
    Start-Sleep -Seconds (6 * $(if ($env:POLL_SECONDS) { [double]$env:POLL_SECONDS } else { 5 }))
    $script:allVms = @(VMware.VimAutomation.Core\Get-VM) + @(Get-Templates)
    $script:byName = $allVms | Group-Object { $_.Name } -AsHashTable -AsString -CaseSensitive
}

function expect([string]$Name, [string]$Id, [string]$To) {
    $found = @(Find-Guest $(if ($byName[$Name]) { $byName[$Name] } else { $allVms }) $Name $Id $To)
    if (-not $found) { $found = @($byName[$Name] | Where-Object { $_ }) }
    if (-not $found -and $Name -cin $moved) { $script:faults += "$Name was not found."; return }
    if (-not $found) { Write-Warning "Not checked: $Name was not found."; $script:unseen++; return }
    $now = Get-HostName $found[0]
    if (-not (Test-Host $now $To)) { $script:faults += "$Name is on $now, not on $To." }
}

# Any further arguments are the host's agents, which go away with it.
function expect_empty([string]$Name) {
    $agents = $args
    $left = $allVms | Where-Object { (Test-Host (Get-HostName $_) $Name) -and $_.Name -notin $agents -and $_.Name -cnotmatch '^vCLS[- ]' }
    $script:faults += @($left | ForEach-Object { "$Name still has $($_.Name)." })
}

function finish {
    if ($faults) { throw "The cluster is not as planned, so switch no host off. $($faults -join ' ')" }
    if ($unseen) { Write-Host "The moves are done and checked. Not found, of the VMs that were to stay: $unseen; see above." }
    else { Write-Host 'Done, and checked.' }
}
