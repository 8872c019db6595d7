package folder

import (
	"cmp"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

func bootID() string { return kernelValue("/proc/sys/kernel/random/boot_id") }

// diskSequence returns the number that the kernel gave the folder's disk when it was attached. Unlike a
// mount's id, it is the same in every namespace.
func diskSequence(path string) string {
	var st unix.Stat_t
	if unix.Stat(path, &st) != nil {
		return ""
	}
	device := fmt.Sprintf("/sys/dev/block/%d:%d", unix.Major(st.Dev), unix.Minor(st.Dev))
	return cmp.Or(kernelValue(device+"/diskseq"), kernelValue(device+"/../diskseq")) // A partition has its disk's.
}

func kernelValue(file string) string {
	value, _ := os.ReadFile(file) // Not every kernel or file system has it.
	return strings.TrimSpace(string(value))
}
