// Package hostedtest has stand-ins for the APIs of Sprites, Daytona and Vercel, on a loopback port with TLS.
//
// A stand-in's machines run real processes, in PID, mount and network namespaces of their own.
// They have this system's programs, a private home folder and /tmp, and no route out. So a stand-in needs root on
// Linux. It pages its lists, limits the rate when told to, and stops machines by each service's rules.
package hostedtest
