package config

import "cmp"

// Tenants limits each tenant of a team server. Zero leaves the default.
type Tenants struct {
	MaxSandboxes int  `json:"max_sandboxes" doc:"The most sandboxes of one tenant, stopped and evicted ones included. Unset, 10."`
	MaxHistory   Size `json:"max_history" doc:"The most that one tenant's checkpoints and saved home folders take in the store. Unset, 20GiB, and without store.blobs at most a tenth of the disk."`
}

// What a tenant gets where the configuration sets nothing.
const (
	DefaultTenantSandboxes = 10
	DefaultTenantHistory   = 20 * GiB

	// These are for each of its sandboxes.
	defaultTenantMemory = 2 * GiB
	defaultTenantPIDs   = 2048
	defaultTenantDisk   = 10 * GiB
)

// Sandboxes returns how many sandboxes a tenant may have.
func (t Tenants) Sandboxes() int { return cmp.Or(t.MaxSandboxes, DefaultTenantSandboxes) }

// ForTenant fills in the limits that a tenant's sandbox is never without.
func (r Resources) ForTenant() Resources {
	r.Memory, r.PIDs, r.Disk = cmp.Or(r.Memory, defaultTenantMemory), cmp.Or(r.PIDs, defaultTenantPIDs), cmp.Or(r.Disk, defaultTenantDisk)
	return r
}
