package folder

import "golang.org/x/sys/unix"

func bootID() string {
	id, _ := unix.Sysctl("kern.bootsessionuuid") // It fails only for an unknown name.
	return id
}

func diskSequence(string) string { return "" }
