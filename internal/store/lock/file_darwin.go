package lock

// setLock is F_OFD_SETLK in <sys/fcntl.h>.
const setLock = 90
