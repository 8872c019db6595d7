package wire

// SetQuota replaces the limits that the guest enforces itself. They hold until the guest ends.
const SetQuota Method[Quota, None] = "quota"

// A Quota limits a sandbox. A zero field sets no limit.
type Quota struct {
	Memory int64 // bytes; the guest enforces it only where no cgroup does
	Disk   int64 // bytes in all the folders that commands write to

	// Sandboxes is how many a tenant may have on a machine that it shares with others. A sandbox then never holds more
	// of a disk than it leaves free. Its share is what gives all of the tenant's sandboxes half of the machine, and it is
	// held to its share of the memory while that is short.
	Sandboxes int64
	// ShareDisk holds it to its share of the disk's bytes and files too.
	ShareDisk bool
}
