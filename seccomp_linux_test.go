package headrace_test

import (
	"os"
	"os/exec"
	"runtime"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

const denyEnv = "HEADRACE_TEST_DENY_PROCESS_READS"

// denyProcessReadsIfAsked does to process_vm_readv what a container's seccomp
// profile does.
func denyProcessReadsIfAsked() {
	if os.Getenv(denyEnv) == "" {
		return
	}
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	filter := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: unix.SYS_PROCESS_VM_READV, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
	}
	program := unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	if err := unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0); err != nil {
		panic(err)
	}
	if _, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(&program))); errno != 0 {
		panic(errno)
	}
}

// canReadProcess reports whether process_vm_readv works on pid. Address 0 is
// never mapped, so a call that is allowed fails with EFAULT.
func canReadProcess(pid int) bool {
	var b byte
	_, err := unix.ProcessVMReadv(pid, []unix.Iovec{{Base: &b, Len: 1}}, []unix.RemoteIovec{{Len: 1}}, 0)
	return err == unix.EFAULT
}

func TestConformanceSharedMemory(t *testing.T) { conformance(t, sharedMemory) }

func TestConformanceSharedMemoryWithoutProcessReads(t *testing.T) {
	if os.Getenv(denyEnv) != "" {
		if canReadProcess(os.Getpid()) {
			t.Fatal("process_vm_readv is still allowed")
		}
		conformance(t, sharedMemory)
		return
	}
	// A filter cannot be taken off again, so it gets a process of its own.
	run := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.short")
	run.Env = append(os.Environ(), denyEnv+"=1")
	if output, err := run.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, output)
	}
}
