package sockets

import (
	"fmt"
	"os"
)

// withShortPath calls use with a short name for the folder.
func withShortPath(folder string, use func(short string) error) error {
	dir, err := os.Open(folder)
	if err != nil {
		return err
	}
	defer dir.Close()
	return use(fmt.Sprintf("/proc/self/fd/%d", dir.Fd()))
}
