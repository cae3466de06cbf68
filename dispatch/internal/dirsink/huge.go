package dirsink

import (
	"errors"
	"math/big"
	"runtime"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/headrace/headrace/dispatch/internal/fsys"
	"github.com/headrace/headrace/internal/memory"
)

// On tmpfs, allocating small pages is half the work of a pull, so huge pages are
// made ahead of the writes. They can also cost more than they save, where memory
// is fragmented or a hypervisor has taken it back, and then the pull stops asking.

const (
	// hugeStep is long enough to hide the cost of the calls, and short enough that
	// the new pages are still in the cache when they are written.
	hugeStep = 4 * memory.HugePage
	// smallPagesTime is about what a step takes in small pages.
	smallPagesTime = 4 * time.Millisecond
	// maxHugeLoss is how far behind small pages a run of steps may fall.
	maxHugeLoss = 20 * time.Millisecond
	// waitDiscount lets a step that sleeps for long count too.
	waitDiscount = 10
)

// A hugeBudget is shared by the files of a pull.
type hugeBudget struct {
	mu   sync.Mutex
	loss time.Duration
}

func (b *hugeBudget) isSpent() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.loss > maxHugeLoss
}

func (b *hugeBudget) charge(took time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.loss = max(b.loss+took-smallPagesTime, 0)
}

// hugePages belongs to one file, whose chunks come in any order.
type hugePages struct {
	mu   sync.Mutex
	made big.Int // a bit for each step
	done bool
}

func (h *hugePages) prepare(fd int, offset, fileSize int64, budget *hugeBudget) {
	h.mu.Lock()
	defer h.mu.Unlock()
	step := int(offset / hugeStep)
	start := int64(step) * hugeStep
	end := min(start+hugeStep, fileSize/memory.HugePage*memory.HugePage)
	if h.done || h.made.Bit(step) == 1 || end <= start {
		return
	}
	h.made.SetBit(&h.made, step, 1)
	if h.done = budget.isSpent() || !fsys.IsTmpfs(fd); h.done {
		return
	}
	budget.charge(costOf(func() {
		// Small pages will do, and the write reports a lack of space.
		err := memory.MakeHuge(fd, memory.Range{Offset: start, Length: end - start})
		h.done = err != nil && !errors.Is(err, unix.EAGAIN)
	}))
}

// costOf returns the processor time that work takes. The clock would also count
// the turns of other threads, which on busy cores are many times a cheap step.
func costOf(work func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	began, used := time.Now(), threadTime()
	work()
	return max(threadTime()-used, time.Since(began)/waitDiscount)
}

func threadTime() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &t) // without it only waits count
	return time.Duration(t.Nano())
}
