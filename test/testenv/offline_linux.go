package testenv

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// GoOffline is for a TestMain. It runs the test program again in a network namespace that has nothing but
// loopback, and returns only in that copy, or if this user cannot make one. See [NeedOffline].
func GoOffline() {
	var err error
	switch {
	case os.Getenv(offlineVariable) != "":
		err = raiseLoopback()
	case probeNamespaces() == nil:
		if err = rerunOffline(); err == nil {
			os.Exit(0)
		}
	}
	if err != nil {
		fmt.Fprintln(os.Stderr, "run the tests in a network namespace of their own:", err)
		os.Exit(1)
	}
}

// rerunOffline builds the product first, since that may need the network.
func rerunOffline() error {
	static, errStatic := staticBinary()
	underTest, errUnderTest := binaryUnderTest()
	if err := errors.Join(errStatic, errUnderTest); err != nil {
		return err
	}
	again := exec.Command("/proc/self/exe", os.Args[1:]...) //nolint:noctx // It is the test program itself.
	again.Env = append(os.Environ(), offlineVariable+"=1", binaryVariable+"="+static, raceBinaryVariable+"="+underTest)
	again.Stdout, again.Stderr = os.Stdout, os.Stderr
	again.SysProcAttr = &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	if uid, gid := os.Geteuid(), os.Getegid(); uid != 0 {
		again.SysProcAttr = &syscall.SysProcAttr{
			Cloneflags:  syscall.CLONE_NEWUSER | syscall.CLONE_NEWNET,
			UidMappings: []syscall.SysProcIDMap{{ContainerID: uid, HostID: uid, Size: 1}},
			GidMappings: []syscall.SysProcIDMap{{ContainerID: gid, HostID: gid, Size: 1}},
			AmbientCaps: []uintptr{unix.CAP_NET_ADMIN},
		}
	}
	return again.Run()
}

func raiseLoopback() error {
	socket, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	request, err := unix.NewIfreq("lo")
	if err == nil {
		request.SetUint16(unix.IFF_UP)
		err = unix.IoctlIfreq(socket, unix.SIOCSIFFLAGS, request)
	}
	return errors.Join(err, unix.Close(socket))
}
