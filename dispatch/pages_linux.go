package dispatch

import (
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/internal/memory"
)

// preferHugePages is for memory that is about to be written whole. If it is new,
// faults of small pages would cost more than the copy.
func preferHugePages(b []byte) {
	skip := int(-uintptr(unsafe.Pointer(unsafe.SliceData(b))) % memory.HugePage)
	if whole := (len(b) - skip) / memory.HugePage * memory.HugePage; whole > 0 {
		_ = unix.Madvise(b[skip:][:whole], unix.MADV_HUGEPAGE) // it is only advice
	}
}
